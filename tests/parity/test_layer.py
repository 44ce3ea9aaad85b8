"""The layer against the NumPy and PyTorch references: the output, d_x and every gradient."""

from itertools import product

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from swiglu_mlx.core.mlp import gated_mlp
from tests.support.parity import (
    HALVES,
    PLAIN_GATES,
    PROJECTIONS,
    ROUTES,
    each_activation,
    each_dtype,
    each_mode,
    each_route,
    in_mode,
    inputs,
    make_layer,
)

each_bias = pytest.mark.parametrize("bias", [False, True], ids=["no-bias", "bias"])


@each_bias
@each_mode
@each_activation
@pytest.mark.parametrize(
    ("route", "dtype"), [("cpu", mx.float64), *product(ROUTES, [mx.float32])], ids=str
)
def test_all_three_agree(parity, dtype, activation, mode, bias):
    mlp = make_layer(24, 41, dtype, bias, activation=activation, **in_mode(mode, 39))
    parity(mlp, *inputs((3, 13, 24), dtype, scale=4))  # reaches gpt_oss's limits


@each_mode
@each_activation
@each_dtype(*HALVES)
@each_route
def test_all_three_agree_in_half_precision(parity, dtype, activation, mode):
    mlp = make_layer(24, 41, dtype, True, activation=activation, **in_mode(mode, 39))
    x, d_out = inputs((3, 13, 24), dtype)
    if activation == "relu":  # exact sums: a rounding could flip the gate's sign
        x, mlp.gate_proj.weight = mx.round(x), mx.round(8 * mlp.gate_proj.weight) / 8
    parity(mlp, x, d_out)


@pytest.mark.parametrize("up_first", [False, True])
@each_route
def test_a_fused_projection_agrees(parity, up_first):
    def call(mlp, x):
        halves = [mlp.gate_proj.weight, mlp.up_proj.weight]
        fused = nn.Linear(24, 2 * 41, bias=False)
        fused.weight = mx.concatenate(halves[::-1] if up_first else halves)
        return gated_mlp([fused, mlp.down_proj], x, mlp.settings, up_first)

    parity(make_layer(24, 41, mx.bfloat16), *inputs((13, 24), mx.bfloat16), call=call)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@each_route
def test_trainable_quantization_scales_agree_at_every_bit_width(parity, bits):
    mlp = make_layer(64, 96, mx.float32, True, bits=bits)
    for name in PROJECTIONS:
        mlp[name].unfreeze(keys=["scales", "biases", "bias"])
    parity(mlp, *inputs((19, 64), mx.float32))


@each_route
@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    leading=st.lists(st.integers(1, 5), max_size=3),
    dims=st.integers(8, 20),
    hidden=st.integers(16, 70),
    bias=st.booleans(),
    activation=st.sampled_from(list(PLAIN_GATES)),
    rank=st.none() | st.integers(1, 5),
    tile=st.none() | st.integers(1, 40),
    frozen=st.sets(st.sampled_from(PROJECTIONS)),
    seed=st.integers(0, 2**16),
)
def test_any_layer_agrees(
    parity, leading, dims, hidden, bias, activation, rank, tile, frozen, seed
):
    options = {"activation": activation, "recompute": tile is not None, "tile_tokens": tile}
    mlp = make_layer(dims, hidden, mx.float32, bias, rank=rank, seed=seed, **options)
    for name in frozen:
        mlp[name].freeze()
    # A gradient of a few entries can cancel, which magnifies its relative error.
    parity(mlp, *inputs((*leading, dims), mx.float32, seed=seed + 1), tolerance=1e-4)
