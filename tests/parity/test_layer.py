"""The layer against the NumPy and PyTorch references: the output, d_x and every gradient."""

from itertools import product

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.layers import MODES
from tests.support.parity import (
    HALVES,
    PLAIN_GATES,
    PROJECTIONS,
    ROUTES,
    assert_parity,
    each_activation,
    each_dtype,
    each_mode,
    each_route,
    inputs,
    make_layer,
    mlx_results,
    numpy_results,
    on,
    plain,
    relative_errors,
)

each_bias = pytest.mark.parametrize("bias", [False, True], ids=["no-bias", "bias"])
# The layer may tie with plain MLX, and then the order of a sum decides which is ahead.
TIE = 1.02


@each_bias
@each_mode
@each_activation
@pytest.mark.parametrize(
    ("route", "dtype"), [("cpu", mx.float64), *product(ROUTES, [mx.float32])], ids=str
)
def test_all_three_agree(route, dtype, activation, mode, bias):
    with on(route):
        mlp = make_layer(24, 41, dtype, bias, activation=activation, **MODES[mode])
        assert_parity(mlp, *inputs((3, 13, 24), dtype, scale=4))  # reaches gpt_oss's limits


@each_bias
@each_mode
@each_activation
@each_dtype(*HALVES)
@each_route
def test_all_three_agree_in_half_precision(route, dtype, activation, mode, bias):
    with on(route):
        mlp = make_layer(24, 41, dtype, bias, activation=activation, **MODES[mode])
        x, d_out = inputs((3, 13, 24), dtype)
        if bias and activation == "relu":  # exact sums: a rounding could flip the gate's sign
            x, mlp.gate_proj.weight = mx.round(x), mx.round(8 * mlp.gate_proj.weight) / 8
        assert_parity(mlp, x, d_out)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("tokens", "dims", "hidden"), [(252, 123, 431), (369, 341, 4231), (508, 128, 256), (63, 41, 41)]
)
@each_route
def test_awkward_shapes_agree(route, tokens, dims, hidden, recompute):
    with on(route):
        options = {"recompute": True, "tile_tokens": 100} if recompute else {}
        mlp = make_layer(dims, hidden, mx.float32, True, **options)
        assert_parity(mlp, *inputs((tokens, dims), mx.float32))


@each_mode
@each_dtype(mx.float32, *HALVES)
@pytest.mark.parametrize(("rank", "bits"), [(4, None), (None, 4), (4, 4)])
@each_route
def test_adapted_and_quantized_layers_agree(route, rank, bits, dtype, mode):
    with on(route):
        mlp = make_layer(64, 96, dtype, True, rank=rank, bits=bits, **MODES[mode])
        assert_parity(mlp, *inputs((2, 19, 64), dtype))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@each_route
def test_trainable_quantization_scales_agree_at_every_bit_width(route, bits):
    with on(route):
        mlp = make_layer(64, 96, mx.float32, True, bits=bits)
        for name in PROJECTIONS:
            mlp[name].unfreeze(keys=["scales", "biases", "bias"])
        assert_parity(mlp, *inputs((19, 64), mx.float32))


@each_route
@settings(max_examples=40, derandomize=True, database=None, deadline=None)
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
def test_any_layer_agrees(route, leading, dims, hidden, bias, activation, rank, tile, frozen, seed):
    options = {"activation": activation, "recompute": tile is not None, "tile_tokens": tile}
    with on(route):
        mlp = make_layer(dims, hidden, mx.float32, bias, rank=rank, seed=seed, **options)
        for name in frozen:
            mlp[name].freeze()
        # A gradient of a few entries can cancel, which magnifies its relative error.
        assert_parity(mlp, *inputs((*leading, dims), mx.float32, seed=seed + 1), tolerance=1e-4)


def error_ratios(mlp, dtype):
    x, d_out = inputs((128, mlp.dims), dtype)
    exact = numpy_results(mlp, x, d_out)
    ours = relative_errors(mlx_results(mlp, x, d_out), exact)
    theirs = relative_errors(mlx_results(mlp, x, d_out, plain), exact)
    return {name: ours[name] / theirs[name] for name in exact}


def assert_no_worse_than_plain(dtype, *layers):
    draws = [error_ratios(mlp, dtype) for mlp in layers]
    ratios = {name: round(sum(d[name] for d in draws) / len(draws), 2) for name in draws[0]}
    assert max(ratios.values()) <= TIE, ratios


@each_activation
@each_dtype(*HALVES)
@each_route
def test_half_precision_error_is_not_above_plain_mlx(route, dtype, activation):
    with on(route):
        assert_no_worse_than_plain(dtype, make_layer(128, 256, dtype, True, activation=activation))


@each_dtype(*HALVES)
@each_route
def test_summing_over_tiles_keeps_the_error_below_plain_mlx(route, dtype):
    with on(route):
        assert_no_worse_than_plain(dtype, make_layer(128, 256, dtype, **MODES["recompute"]))


@pytest.mark.parametrize("bits", [None, 4])
@each_dtype(*HALVES)
@each_route
def test_lora_error_is_not_above_plain_mlx(route, dtype, bits):
    with on(route):
        # Errors through a rank of 8 are few and correlated: one draw varies by a tenth.
        layers = [make_layer(128, 256, dtype, rank=8, bits=bits, seed=seed) for seed in range(4)]
        assert_no_worse_than_plain(dtype, *layers)
