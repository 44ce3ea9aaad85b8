"""The gate alone, on MLX ops and on the kernels, against float64."""

import math

import mlx.core as mx
import numpy as np
import pytest

from swiglu_mlx import SwiGLU, swiglu
from swiglu_mlx.gate import ACTIVATIONS, exportable_gate, gate_backward, gate_forward
from tests.support.compare import assert_close, to_numpy
from tests.support.parity import (
    HALVES,
    TOLERANCE,
    each_activation,
    each_dtype,
    each_route,
    exact_gate,
    inputs,
    on,
)

SIZE = 64  # enough for the kernels to be chosen


def training_gate(activation):
    return lambda gate, up: gate_forward(ACTIVATIONS[activation], gate, up)


def eval_gate(activation):
    return lambda gate, up: exportable_gate(ACTIVATIONS[activation], gate, up)


each_form = pytest.mark.parametrize("form", [training_gate, eval_gate], ids=["train", "eval"])


def results(fn, gate, up, d_h):
    [h], grads = mx.vjp(fn, [gate, up], [d_h])
    assert h.dtype == mx.result_type(gate, up)
    return dict(zip(("h", "d_gate", "d_up"), map(to_numpy, (h, *grads)), strict=True))


def every_value(dtype):
    return mx.arange(2**16).astype(mx.uint16).view(dtype)


@each_route
def test_the_first_argument_is_the_one_activated(route):
    with on(route):
        for shape in [(), (1,), (SIZE,)]:
            h = swiglu(mx.full(shape, 1.0), mx.full(shape, 2.0))
            assert h.shape == shape
            assert to_numpy(h) == pytest.approx(1.46212, abs=1e-5)


@pytest.mark.parametrize("training", [True, False])
@each_route
def test_the_layer_activates_gate_proj(route, training):
    with on(route):
        mlp = SwiGLU(8, 8).train(training)
        mlp.gate_proj.weight = mlp.down_proj.weight = mx.eye(8)
        mlp.up_proj.weight = 2 * mx.eye(8)
        assert to_numpy(mlp(mx.ones((2, 8)))) == pytest.approx(1.46212, abs=1e-5)


@each_activation
@each_dtype(*HALVES)
@each_route
def test_every_half_precision_gate_is_within_one_rounding(route, dtype, activation):
    with on(route):
        gate = mx.where(mx.isfinite(every_value(dtype)), every_value(dtype), 0)
        if route == "gpu":  # which may read float32's subnormals as zero, and so switch relu off
            gate = mx.where(mx.abs(gate.astype(mx.float32)) < 2.0**-126, 0, gate)
        arrays = gate, mx.full(gate.shape, 0.75, dtype), mx.full(gate.shape, -0.625, dtype)
        found, expected = (
            results(training_gate(activation), *arrays),
            exact_gate(activation, *arrays),
        )
    # Half a unit in the last place. Under that lies float32's own error, which is absolute where
    # terms cancel: in each slope, and in the negative tails of the GELUs.
    rounding = 0.51 * mx.finfo(dtype).eps
    underflow = 2.0**-25 if dtype == mx.float16 else 1e-35
    for name, values in expected.items():
        cancels = name == "d_gate" or "gelu" in activation
        allowed = rounding * np.abs(values) + underflow + 1e-6 * cancels
        wrong = ~(np.abs(found[name] - values) <= allowed)
        assert not wrong.any(), f"{name} at gates {to_numpy(gate)[wrong]}"


@each_activation
@each_dtype(*HALVES)
@each_route
def test_every_nan_stays_nan(route, dtype, activation):
    with on(route):
        values = every_value(dtype)
        nans = values[mx.array(np.flatnonzero(np.array(mx.isnan(values))))]
        ones = mx.ones_like(nans)
        for (gate, up), affected in [((nans, ones), "d_up"), ((ones, nans), "d_gate")]:
            found = results(training_gate(activation), gate, up, ones)
            assert np.isnan(found["h"]).all()
            assert np.isnan(found[affected]).all()


@each_form
@each_activation
@each_dtype(mx.float32, *HALVES)
@each_route
def test_extreme_gates_give_finite_values_and_gradients(route, dtype, activation, form):
    with on(route):
        gate = mx.array([-1e4, -100, -89, -20, -12, 12, 20, 89, 100, 1e4], dtype)
        arrays = gate, mx.full(gate.shape, 2, dtype), mx.ones_like(gate)
        found, tolerance = results(form(activation), *arrays), TOLERANCE[dtype]
        for name, values in exact_gate(activation, *arrays).items():
            np.testing.assert_allclose(found[name], values, rtol=tolerance, atol=1e-5, err_msg=name)


@each_form
@each_route
def test_a_product_too_large_for_float16_is_infinite(route, form):
    with on(route):
        gate = mx.full(SIZE, 300, mx.float16)
        assert form("silu")(gate, gate).tolist() == [math.inf] * SIZE
        assert form("silu")(gate, -gate).tolist() == [-math.inf] * SIZE


@each_route
def test_a_gradient_that_fits_float16_survives_a_product_that_does_not(route):
    with on(route):
        gate, large = mx.full(SIZE, -8, mx.float16), mx.full(SIZE, 1000, mx.float16)
        found, expected = (
            results(swiglu, gate, large, large),
            exact_gate("silu", gate, large, large),
        )
        assert_close(found, expected, TOLERANCE[mx.float16])


VIEWS = {
    "split": lambda a: mx.split(a, 2, axis=-1)[1],
    "transposed": lambda a: a[:, :12].T,
    "reversed": lambda a: a[::-1, ::-2],
    "broadcast": lambda a: mx.broadcast_to(a[3, :12], (12, 12)),
}


@pytest.mark.parametrize("view", VIEWS)
@each_route
def test_views_give_what_their_copies_give(route, view):
    with on(route):
        arrays = [*inputs((12, 24), mx.float32), inputs((12, 24), mx.float32, seed=2)[0]]
        views = list(map(VIEWS[view], arrays))
        assert_close(results(swiglu, *views), exact_gate("silu", *views), TOLERANCE[mx.float32])


@each_route
def test_shapes_broadcast_and_dtypes_promote(route):
    with on(route):
        up, d_h = inputs((5, 12), mx.float32)
        gate = inputs((12,), mx.bfloat16, seed=2)[0]
        found, expected = results(swiglu, gate, up, d_h), exact_gate("silu", gate, up, d_h)
    assert_close({"sum": found.pop("d_gate")}, {"sum": expected.pop("d_gate").sum(0)}, 2**-8)
    assert_close(found, expected, TOLERANCE[mx.float32])


@each_route
def test_empty_inputs_give_empty_results(route):
    with on(route):
        found = results(swiglu, *[mx.zeros((0, 16))] * 3)
    assert [values.shape for values in found.values()] == [(0, 16)] * 3


@each_route
def test_every_variant_in_one_eval_runs_its_own_code(route):
    with on(route):
        pending = []
        for name, activation in ACTIVATIONS.items():
            for dtype in (mx.float32, *HALVES):
                gate, up = inputs((SIZE,), dtype, scale=4)
                h = gate_forward(activation, gate, up)
                pending.append((name, [gate, up, up], h, gate_backward(activation, gate, up, up)))
        mx.eval(pending)
        for name, arrays, h, outputs in pending:
            expected, tolerance = exact_gate(name, *arrays), TOLERANCE[h.dtype]
            assert_close({"h": to_numpy(h)}, {"h": expected["h"]}, tolerance)
            found = dict(zip(expected, map(to_numpy, outputs), strict=True))
            assert_close(found, expected, tolerance)


@pytest.mark.parametrize(
    ("up", "message"),
    [(mx.ones(3, mx.int32), "floating-point up, received .*int32"), ([1.0], "mx.array for up")],
)
def test_anything_but_a_floating_array_is_refused(up, message):
    with pytest.raises(TypeError, match=message):
        swiglu(mx.ones(3), up)
