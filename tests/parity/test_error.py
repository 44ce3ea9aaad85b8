"""Half-precision error against float64, beside that of plain MLX on the same layer."""

import pytest

from tests.support.layers import MODES
from tests.support.parity import (
    HALVES,
    each_activation,
    each_dtype,
    each_route,
    inputs,
    make_layer,
    mlx_results,
    numpy_results,
    on,
    plain,
    relative_errors,
)

# The layer may round just as plain MLX does, and then the order of a sum decides which is ahead.
TIE = 1.02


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
