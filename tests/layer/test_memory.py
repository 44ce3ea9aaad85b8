"""Memory, in units of one T x H array."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx.cli.measure import held_bytes, peak_bytes
from swiglu_mlx.core.recompute import recomputed
from swiglu_mlx.settings import recomputing
from tests.support.layers import as_loss, gradients, make, matmuls, ours, plain

drained_peak = partial(peak_bytes, drained=True)  # Metal's buffers in flight would hide these

DIMS, HIDDEN, TOKENS = 32, 128, 1024
X = DIMS / HIDDEN
LOW = 3 * 4 / HIDDEN  # the three adapters' products, of rank 4


def training_step(forward, depth, kind, dtype, tokens=TOKENS, compiled=False, **options):
    def residual(stack, x):
        for layer in stack.layers:
            x = x + forward(layer, x)
        return x

    layers = [make(kind, DIMS, HIDDEN, dtype, bias=False, **options) for _ in range(depth)]
    stack, x = nn.Sequential(*layers), mx.random.normal((tokens, DIMS)).astype(dtype)
    mx.eval(x)
    step = mx.value_and_grad(as_loss(residual, stack), (0, 1))
    if compiled:
        step = mx.compile(step, inputs=mx.random.state, outputs=mx.random.state)
    return lambda: step(stack.trainable_parameters(), x)


def per_layer(measure, forward, kind, dtype, **options):
    shallow, deep = (measure(training_step(forward, n, kind, dtype, **options)) for n in (4, 12))
    return (deep - shallow) / 8 / (TOKENS * HIDDEN * dtype.size)


CASES = [
    ("dense", mx.float32),
    ("dense", mx.bfloat16),
    ("lora", mx.bfloat16),
    ("qlora", mx.bfloat16),
]
each_case = pytest.mark.parametrize(("kind", "dtype"), CASES)
each_form = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@each_form
@each_case
@pytest.mark.parametrize(("recompute", "arrays"), [(False, 2 + X), (True, X)])
def test_a_layer_holds_its_input_gate_and_up_or_only_its_input(
    kind, dtype, compiled, recompute, arrays
):
    held = per_layer(held_bytes, ours, kind, dtype, compiled=compiled, recompute=recompute)
    if kind != "dense" and not recompute:
        arrays += 2 * LOW  # in float32, or at twice the rank
    assert held == pytest.approx(arrays, abs=0.1)


def test_recompute_can_be_forced_for_a_while():
    def forced(layer, x):
        with recomputing():
            return layer(x)

    assert per_layer(held_bytes, forced, "dense", mx.float32) == pytest.approx(X, abs=0.1)
    assert per_layer(held_bytes, ours, "dense", mx.float32) == pytest.approx(2 + X, abs=0.1)


def test_forced_recompute_reaches_the_second_run_of_a_checkpoint():
    def forced(layer, x):
        with recomputing():
            return recomputed(ours, layer, x)

    x = mx.ones((4, 32))
    expected = gradients(partial(recomputed, ours), make(recompute=True), x)
    assert matmuls(gradients(forced, make(), x)) == matmuls(expected)


@each_form
def test_dropout_masks_are_not_held(compiled):
    held = per_layer(held_bytes, ours, "lora", mx.float32, compiled=compiled, dropout=0.1)
    assert held == pytest.approx(2 + X + LOW, abs=0.1)


def test_dora_holds_gate_and_up_once():
    held = per_layer(held_bytes, ours, "dora", mx.float32)
    assert held == pytest.approx(2 + 2 * X + LOW, abs=0.1)


def test_plain_autodiff_holds_five_arrays():
    assert per_layer(held_bytes, plain, "dense", mx.float32) == pytest.approx(5 + X, abs=0.1)


@each_case
def test_the_peak_grows_with_depth_only_by_what_is_held(kind, dtype):
    assert per_layer(drained_peak, ours, kind, dtype) < 3.2


@pytest.mark.parametrize("kind", ["dense", "lora"])
def test_the_recompute_peak_is_flat_beyond_input_sized_arrays(kind):
    def peak(tokens):
        options = {"recompute": True, "tile_tokens": 512}
        return drained_peak(training_step(ours, 1, kind, mx.float32, tokens, **options))

    growth = (peak(20_480) - peak(4_096)) / ((20_480 - 4_096) * DIMS * 4)
    assert growth < 10  # the default mode's is several T x H arrays, each of 4 inputs' size
