"""The lean backward pass on the children of mlx-lm's SwitchGLU, against a loop over experts."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import activations, switch_layers

from swiglu_mlx.core.experts import eval_experts, gated_experts
from swiglu_mlx.settings import Settings
from tests.support.compare import assert_close
from tests.support.parity import (
    HALVES,
    PROJECTIONS,
    each_dtype,
    each_mode,
    each_route,
    fill,
    in_mode,
    inputs,
    mlx_results,
    normal,
    numpy_results,
    on,
    reference_results,
)

DIMS, HIDDEN, EXPERTS = 32, 64, 4
KINDS = {
    "plain": {},
    "biases": {"bias": True},
    "quantized": {"bits": 4, "bias": True},
    "lora": {"rank": 4},
    "qlora": {"rank": 4, "bits": 4, "bias": True},
    "gpt_oss": {"activation": "gpt_oss", "bias": True},
}


def make_experts(dtype=mx.float32, activation="silu", bias=False, **options):
    gate = {"silu": switch_layers.SwiGLU, "gpt_oss": activations.SwigluOAI}[activation]()
    return fill(switch_layers.SwitchGLU(DIMS, HIDDEN, EXPERTS, gate, bias), dtype, **options)


def ours(glu, x, indices, mode, activation="silu"):
    layers = tuple(glu[name] for name in PROJECTIONS)
    settings = Settings(activation, **in_mode(mode, math.prod(indices.shape[:-1])))
    return gated_experts(layers, x, indices, settings)


def random_indices(*shape):
    return mx.array(np.random.default_rng(3).integers(EXPERTS, size=shape), mx.uint32)


def assert_matches_loop(parity, glu, indices, mode, activation="silu", dtype=mx.float32, view=None):
    """Ours, mlx-lm's, and the loops in NumPy and PyTorch all agree."""
    # Large inputs reach gpt_oss's limits, where a half-precision rounding would switch a slope.
    x = inputs((*indices.shape[:-1], DIMS), dtype, scale=4 if dtype == mx.float32 else 1)[0]
    x = view(x) if view else x
    d_out = inputs((*indices.shape, DIMS), dtype)[1]
    call = partial(ours, indices=indices, mode=mode, activation=activation)
    references = reference_results(glu, x, d_out, indices=indices, activation=activation)
    found = parity(glu, x, d_out, call=call, references=references)
    if dtype == mx.float32:
        assert_close(found, mlx_results(glu, x, d_out, lambda glu, x: glu(x, indices)), 1e-5)


@each_mode
@pytest.mark.parametrize("kind", KINDS)
@each_route
def test_each_kind_of_expert_matches_the_loop(parity, kind, mode):
    activation = KINDS[kind].get("activation", "silu")
    assert_matches_loop(
        parity, make_experts(**KINDS[kind]), random_indices(2, 19, 2), mode, activation
    )


@each_mode
@each_dtype(*HALVES)
@pytest.mark.parametrize("kind", KINDS)
@each_route
def test_half_precision_experts_match_the_loop(parity, kind, dtype, mode):
    glu, activation = make_experts(dtype, **KINDS[kind]), KINDS[kind].get("activation", "silu")
    assert_matches_loop(parity, glu, random_indices(2, 19, 2), mode, activation, dtype)


@each_dtype(mx.float32, mx.bfloat16)
@pytest.mark.parametrize("kind", ["biases", "qlora"])
@pytest.mark.parametrize("route", ["cpu"])  # a GPU runs mlx-lm's own code in eval mode
def test_eval_mode_matches_the_loop(parity, kind, dtype):
    def call(glu, x):
        return eval_experts([glu[name] for name in PROJECTIONS], x, indices, "silu")

    glu, indices = make_experts(dtype, **KINDS[kind]).eval(), random_indices(256, 2)
    x, d_out = inputs((256, DIMS), dtype)[0], inputs((256, 2, DIMS), dtype)[1]
    references = reference_results(glu, x, d_out, indices=indices, activation="silu")
    parity(glu, x, d_out, call=call, references=references)


ROUTINGS = {
    "an expert with no tokens": lambda: mx.array([0, 2, 2, 3])[random_indices(20, 2)],
    "first and last with no tokens": lambda: mx.clip(random_indices(20, 2), 1, 2),
    "all tokens on one": lambda: mx.full((20, 1), 2),
    "63 indices": lambda: random_indices(21, 3),  # mlx-lm sorts from 64 on
    "64 indices": lambda: random_indices(32, 2),
    "one token": lambda: mx.array([[3, 1]]),
    "no token axis": lambda: mx.array([3, 1]),
}


@each_mode
@pytest.mark.parametrize("kind", ["biases", "qlora"])
@pytest.mark.parametrize("routing", ROUTINGS)
@each_route
def test_uneven_routing_matches_the_loop(parity, routing, kind, mode):
    assert_matches_loop(parity, make_experts(**KINDS[kind]), ROUTINGS[routing](), mode)


@each_mode
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 0][:, None, :], lambda x: mx.contiguous(x.T).T, lambda x: x[::-1, :, ::-1]],
    ids=["inserted axis", "transposed", "reversed"],
)
@each_route
def test_views_of_the_tokens_match_the_loop(parity, view, mode):
    assert_matches_loop(parity, make_experts(), random_indices(40, 1, 2), mode, view=view)


@each_mode
@each_route
def test_trainable_quantization_scales_match_the_loop(parity, mode):
    glu = make_experts(bits=4, bias=True).unfreeze(keys=["scales", "biases", "bias"])
    assert_matches_loop(parity, glu, random_indices(38, 2), mode)


@each_mode
@each_route
def test_a_trainable_router_gets_the_gradients_that_mlx_lm_gives_it(route, mode):
    def mixture(experts):
        def call(block, x):
            scores = mx.softmax(block.router(x), axis=-1)
            indices = mx.argpartition(-scores, kth=1, axis=-1)[..., :2]
            weights = mx.take_along_axis(scores, mx.stop_gradient(indices), axis=-1)
            return (experts(block.glu, x, indices) * weights[..., None]).sum(-2)

        return call

    with on(route):
        block = nn.Module()
        block.glu, block.router = make_experts(), nn.Linear(DIMS, EXPERTS, bias=False)
        block.router.weight = normal(np.random.default_rng(4), (EXPERTS, DIMS), mx.float32, 0.2)
        x, d_out = inputs((2, 19, DIMS), mx.float32)
        found = mlx_results(block, x, d_out, mixture(lambda *args: ours(*args, mode)))
        expected = mlx_results(block, x, d_out, mixture(lambda glu, *args: glu(*args)))
    assert_close(found, expected, 1e-5)


@each_mode
def test_experts_keep_their_gradients_under_checkpoint(mode):
    glu, indices = make_experts(**KINDS["lora"]).freeze(), random_indices(2, 19, 2)
    x, d_out = inputs((2, 19, DIMS), mx.float32)[0], inputs((2, 19, 2, DIMS), mx.float32)[1]
    routed = mx.checkpoint(lambda x, indices: ours(glu, x, indices, mode))
    found = mlx_results(glu, x, d_out, lambda _, x: routed(x, indices))
    assert_close(found, numpy_results(glu, x, d_out, indices, activation="silu"), 1e-5)


@each_mode
def test_zero_tokens_give_an_empty_output(mode):
    # Forward only: MLX cannot differentiate a gather from an empty array, in mlx-lm either.
    out = ours(make_experts(), mx.zeros((0, DIMS)), random_indices(0, 2), mode)
    assert np.array(out).shape == (0, 2, DIMS)
