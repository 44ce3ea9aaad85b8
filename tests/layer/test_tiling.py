import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import device
from swiglu_mlx.core import backward
from swiglu_mlx.core.recompute import default_tile, recomputed
from swiglu_mlx.lm.weighted_sum import weighted_sum
from tests.support.compare import assert_close
from tests.support.layers import MODES, gradients, make, ours, plain, primitives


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
        (None, 950, 512, True, 960),  # under two tiles, so whole
        (None, 1025, 512, True, 384),
        (None, 8192, 512, True, 512),
        (None, 8192, 64, True, 4096),
        (None, 8192, 512, False, 2048),  # as large as the sum of the weight's gradients
        (None, 2**20, 512, True, 2**13),  # at most 128 tiles
        ("metal", 2047, 8192, True, 1024),
        ("metal", 4 * 2047, 14336, True, 640),
    ],
)
def test_the_default_tile_is_a_multiple_of_64_and_large_enough_to_pay(
    backend, tokens, width, frozen, tile, monkeypatch
):
    monkeypatch.setattr(device, "gpu_backend", lambda: backend)
    linear = nn.Linear(2048, 512, bias=False)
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


def test_outputs_that_repeat_or_stop_the_gradient_keep_their_own_cotangents():
    def outputs(x):
        y = mx.sin(x)
        return [mx.stop_gradient(mx.exp(x)), y, y, mx.cos(x)]

    def slope(run):
        return mx.grad(lambda x: sum(n * y.sum() for n, y in enumerate(run(x), 1)))(mx.ones(3))

    assert_close(slope(lambda x: recomputed(outputs, x)), slope(outputs))


def test_a_tiles_vjp_reads_nothing_from_earlier_tiles_or_layers(monkeypatch):
    """MLX would walk back through them all, which takes quadratic time and overflows the stack."""
    graph_sizes, vjp = [], mx.vjp

    def spy(fn, primals, cotangents):
        fresh = [mx.zeros(array.shape, array.dtype) for array in primals]
        graph_sizes.append(primitives(fn(*fresh)).total())
        return vjp(fn, primals, cotangents)

    monkeypatch.setattr(mx, "vjp", spy)
    stack = nn.Sequential(*(make("lora", dropout=0.1, **MODES["recompute"]) for _ in range(4)))
    gradients(ours, stack, mx.ones((12, 32)))
    assert len(graph_sizes) == 4 * 3
    assert len(set(graph_sizes)) == 1
