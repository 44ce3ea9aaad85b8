import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx.backend import device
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
    ("backend", "tokens", "width", "frozen", "tile"),
    [
        (None, 1000, 128, True, 1024),  # under two tiles, so whole
        (None, 1025, 128, True, 576),
        (None, 8192, 128, True, 512),
        (None, 8192, 16, True, 4096),
        (None, 8192, 128, False, 2048),  # as large as the sum of the weight's gradients
        (None, 2**20, 128, True, 2**13),  # at most 128 tiles
        ("metal", 2048, 8192, True, 2048),
        ("metal", 4 * 2047, 14336, True, 1408),
    ],
)
def test_the_default_tile_is_a_multiple_of_64_and_large_enough_to_pay(
    backend, tokens, width, frozen, tile, monkeypatch
):
    monkeypatch.setattr(device, "gpu_backend", lambda: backend)
    linear = nn.Linear(2048, 128, bias=False)
    assert default_tile(tokens, width, linear.freeze() if frozen else linear) == tile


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
