import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx.core import backward
from swiglu_mlx.core.recompute import default_tile, recomputed, weighted_sum
from tests.support.compare import assert_close
from tests.support.layers import gradients, make, ours, plain


@pytest.mark.parametrize(
    ("shape", "tile", "expected"),
    [((2, 5), 4, [4, 4, 2]), ((2, 5), 99, [10]), ((64, 3), 100, [100, 92]), ((3,), 1, [1, 1, 1])],
)
def test_tiles_are_counted_over_the_flattened_batch(shape, tile, expected, monkeypatch):
    seen, original = [], backward.gate_backward

    def spy(activation, gate, *rest):
        seen.append(len(gate))
        return original(activation, gate, *rest)

    monkeypatch.setattr(backward, "gate_backward", spy)
    layer, x = make(recompute=True, tile_tokens=tile), mx.random.normal((*shape, 32))
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))
    assert seen == expected


@pytest.mark.parametrize(
    ("tokens", "frozen", "tile"),
    [(0, True, 1), (1000, True, 1000), (1025, True, 513), (8192, True, 512), (8192, False, 2048)],
)
def test_the_default_tile_is_even_and_outweighs_the_gradient_sums(tokens, frozen, tile):
    linear = nn.Linear(2048, 64, bias=False)
    assert default_tile(tokens, 64, linear.freeze() if frozen else linear) == tile


def score(linear, x, labels):
    return nn.losses.cross_entropy(linear(x), labels)


@pytest.mark.parametrize(
    "total",
    [
        lambda *args, weights: (weights * recomputed(score, *args, tile=4)).sum(),
        lambda *args, weights: weighted_sum(score, *args, weights=weights, tile=4),
    ],
)
def test_any_per_token_function_can_be_tiled(total):
    linear, x = nn.Linear(8, 5), mx.random.normal((10, 8))
    labels, weights = mx.arange(10) % 5, mx.random.uniform(shape=(10,))
    found = gradients(lambda linear, x: total(linear, x, labels, weights=weights), linear, x)
    expected = gradients(lambda linear, x: (weights * score(linear, x, labels)).sum(), linear, x)
    assert_close(found, expected)
