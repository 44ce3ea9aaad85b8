"""Eval mode, which on the CPU has matmuls of its own for long inputs."""

import mlx.core as mx
import pytest

from swiglu_mlx import device
from swiglu_mlx.core.mlp import lean_linear
from tests.support.parity import (
    HALVES,
    each_activation,
    each_dtype,
    each_route,
    inputs,
    make_layer,
    reference_results,
)

TOKENS, DIMS, HIDDEN = 256, 32, 64
# In eval mode the adapters' dropout is off, so the references get no masks.
KINDS = {
    "dense": {},
    "4-bit": {"bits": 4},
    "8-bit": {"bits": 8},
    "lora": {"rank": 4, "dropout": 0.5},
    "4-bit-dora": {"rank": 4, "bits": 4, "dora": True, "dropout": 0.5},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_dtype(mx.float32, *HALVES)
@each_kind
@each_route
def test_a_long_input_agrees(parity, route, kind, dtype):
    x, d_out = inputs((2, TOKENS // 2, DIMS), dtype)
    assert device.eval_pays(x) == (route == "cpu")
    parity(make_layer(DIMS, HIDDEN, dtype, True, **KINDS[kind]).eval(), x, d_out)


@pytest.mark.parametrize("tokens", [1, TOKENS])
@each_activation
@each_route
def test_each_activation_agrees(parity, activation, tokens):
    mlp = make_layer(DIMS, HIDDEN, mx.float32, activation=activation).eval()
    parity(mlp, *inputs((tokens, DIMS), mx.float32, scale=4))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("kind", ["dense", "4-bit"])
@pytest.mark.parametrize("route", ["cpu"])
def test_a_plain_projection_outside_an_mlp_agrees(parity, kind, training, monkeypatch):
    monkeypatch.setattr(device, "has_fast_blas", lambda: True)  # or it would be left to MLX
    mlp = make_layer(DIMS, HIDDEN, mx.bfloat16, True, **KINDS[kind]).train(training)
    del mlp["gate_proj"], mlp["down_proj"]
    x, d_y = inputs((TOKENS, DIMS), mx.bfloat16)[0], inputs((TOKENS, HIDDEN), mx.bfloat16)[1]
    references = reference_results(mlp, x, d_y, projection="up_proj")
    parity(mlp, x, d_y, call=lambda mlp, x: lean_linear(mlp.up_proj, x), references=references)
