"""Half-precision error against float64, beside that of plain MLX on the same layer."""

import numpy as np
import pytest

from tests.support.parity import (
    HALVES,
    ROUTES,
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
# On a GPU, the float32 adapters of a bfloat16 base are multiplied in bfloat16.
ROUNDED_ADAPTERS = 1.1
each_base = pytest.mark.parametrize("bits", [None, 4], ids=["dense", "4-bit"])


def error_ratios(mlp, dtype, seed):
    x, d_out = inputs((128, mlp.dims), dtype, seed=seed)
    exact = numpy_results(mlp, x, d_out)
    ours = relative_errors(mlx_results(mlp, x, d_out), exact)
    theirs = relative_errors(mlx_results(mlp, x, d_out, plain), exact)
    return {name: ours[name] / theirs[name] for name in exact}


def mean_ratios(dtype, draws=1, **options):
    """For each result, our error over plain MLX's, as a mean over layers and inputs."""
    layers = [make_layer(64, 128, dtype, seed=seed, **options) for seed in range(draws)]
    ratios = [error_ratios(mlp, dtype, seed) for seed, mlp in enumerate(layers, draws)]
    return {name: np.mean([each[name] for each in ratios]) for name in ratios[0]}


def assert_within(limit, ratios):
    assert all(ratio <= limit for ratio in ratios.values()), ratios


@each_activation
@each_dtype(*HALVES)
@each_route
def test_half_precision_error_is_not_above_plain_mlx(route, dtype, activation):
    with on(route):
        assert_within(TIE, mean_ratios(dtype, bias=True, activation=activation))


@each_dtype(*HALVES)
@each_route
def test_summing_over_tiles_keeps_the_error_below_plain_mlx(route, dtype):
    with on(route):
        assert_within(TIE, mean_ratios(dtype, recompute=True, tile_tokens=16))


@each_base
@each_dtype(*HALVES)
def test_lora_error_on_the_cpu_is_not_above_plain_mlx(dtype, bits):
    with on("cpu"):
        # Errors through a rank of 8 are few and correlated: one draw varies by a tenth.
        assert_within(TIE, mean_ratios(dtype, draws=4, rank=8, bits=bits))


@pytest.mark.parametrize("update", [0.1, 1, 4])
@each_base
@each_dtype(*HALVES)
@pytest.mark.parametrize("route", [route for route in ROUTES if route != "cpu"])
def test_lora_error_on_the_gpu_route_is_within_a_tenth_of_plain_mlx(route, dtype, bits, update):
    with on(route):
        ratios = mean_ratios(dtype, draws=8, rank=8, bits=bits, update=update)
    assert_within(ROUNDED_ADAPTERS, ratios)
