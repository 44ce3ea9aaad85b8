"""Compare ``SwiGLU`` with the same weights under plain autodiff. Needs only MLX."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend import device
from ..backend.trees import arrays_in, map_arrays
from ..gate import ACTIVATIONS, kernel_backend
from ..layer import SwiGLU
from .measure import held_bytes, peak_bytes, relative_error, seconds
from .process import without_tf32

DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
LAYERS = ("plain", "default", "recompute")
# Tokens, width and hidden width. Every shape here must be large enough for `mlp.lean_pays`.
AWKWARD_SHAPE = (523, 129, 139)
GPU_SHAPE = (4096, 512, 1408)
CPU_SHAPE = (1024, 64, 176)
# A model holds the arrays of every layer at once, but works in only one layer at a time.
DEPTH = 8


def compare() -> dict[str, Any]:
    shape = GPU_SHAPE if device.gpu_backend() else CPU_SHAPE
    sizes = dict(zip(("tokens", "dims", "hidden_dims"), shape, strict=True))
    return {
        **without_tf32(_judge),  # its errors would hide ours
        "shape": {"layers": DEPTH, **sizes},
        "steps": [
            _cost(name, dtype, shape) for dtype in ("float32", "bfloat16") for name in LAYERS
        ],
    }


def _judge() -> dict[str, Any]:
    errors = [row for dtype in DTYPES for row in _errors(dtype)]
    failed = _failed_kernels()
    ok = all(row["ok"] for row in errors) and not failed
    return {"failed_kernels": failed, "errors": errors, "ok": ok}


def _failed_kernels() -> list[str]:
    if device.gpu_backend() is None:
        return []
    variants = product(ACTIVATIONS, DTYPES)
    return [f"{a} {d}" for a, d in variants if not kernel_backend(ACTIVATIONS[a], DTYPES[d])]


def _errors(dtype: str) -> list[dict[str, Any]]:
    tokens, dims, hidden_dims = AWKWARD_SHAPE
    inputs = _inputs(dtype, tokens, dims)
    problems = {
        name: (_layer(name, dtype, dims, hidden_dims, bias=True, tile=tokens // 4), *inputs)
        for name in LAYERS
    }
    with mx.stream(mx.cpu):
        widened = map_arrays(lambda array, _: array.astype(mx.float64), problems["plain"])
        exact_out, exact_grads = _step(_plain, *widened)
    rows: list[dict[str, Any]] = []
    for name, problem in problems.items():
        out, grads = _step(_forward(name), *problem)
        each = map(relative_error, arrays_in(grads), arrays_in(exact_grads))
        worst = float(mx.array(list(each)).max())  # unlike max(), this keeps a NaN
        errors = {"output": relative_error(out, exact_out), "gradients": worst}
        plain = rows[0] if rows else errors
        rounding = max(mx.finfo(DTYPES[dtype]).eps, 5e-6)
        ok = all(error <= 2 * max(rounding, plain[key]) for key, error in errors.items())
        rows.append({"dtype": dtype, "layer": name, **errors, "ok": ok})
    return rows


def _cost(name: str, dtype: str, shape: tuple[int, int, int]) -> dict[str, Any]:
    step = stack_step(name, dtype, shape)
    peak = peak_bytes(step)  # also warms up
    return {
        "dtype": dtype,
        "layer": name,
        "seconds": seconds(step, repeats=3 if device.gpu_backend() else 1),
        "held_bytes": held_bytes(step),
        "peak_bytes": peak,
    }


def stack_step(name: str, dtype: str, shape: tuple[int, int, int]) -> Callable[[], Any]:
    """Forward and backward through ``DEPTH`` layers, each with a norm and a residual."""
    tokens, dims, hidden_dims = shape
    stack = nn.Sequential(*(_layer(name, dtype, dims, hidden_dims, seed) for seed in range(DEPTH)))
    inputs = _inputs(dtype, tokens, dims)
    gain = mx.ones(dims, DTYPES[dtype])
    mx.eval(stack.state, inputs, gain)

    def forward(stack: nn.Sequential, x: mx.array) -> mx.array:
        for layer in stack.layers:
            x = x + _forward(name)(layer, mx.fast.rms_norm(x, gain, 1e-5))
        return x

    return partial(_step, forward, stack, *inputs)


def _layer(
    name: str,
    dtype: str,
    dims: int,
    hidden_dims: int,
    seed: int = 0,
    bias: bool = False,
    tile: int | None = None,
) -> SwiGLU:
    """A layer whose weights are the same for every ``name``."""
    options: Any = {"recompute": True, "tile_tokens": tile} if name == "recompute" else {}
    layer = SwiGLU(dims, hidden_dims, bias, key=mx.random.key(seed), **options)
    layer.set_dtype(DTYPES[dtype])
    return layer


def _inputs(dtype: str, tokens: int, dims: int) -> tuple[mx.array, mx.array]:
    """An input, and a gradient for the output."""
    x, d_out = mx.random.normal((2, tokens, dims), key=mx.random.key(1))
    return (3 * x).astype(DTYPES[dtype]), d_out.astype(DTYPES[dtype])


def _step(
    forward: Callable[..., mx.array], layer: nn.Module, x: mx.array, d_out: mx.array
) -> tuple[mx.array, Any]:
    """The output, and the gradients of the parameters and of ``x``."""

    def objective(params: Any, x: mx.array) -> tuple[mx.array, mx.array]:
        out = forward(layer.update(params), x)
        return (out * d_out).sum(), out

    params = layer.parameters()
    (_, out), grads = mx.value_and_grad(objective, argnums=(0, 1))(params, x)
    layer.update(params)
    return out, grads


def _forward(name: str) -> Callable[..., mx.array]:
    return _plain if name == "plain" else SwiGLU.__call__


def _plain(layer: SwiGLU, x: mx.array) -> mx.array:
    return layer.down_proj(nn.silu(layer.gate_proj(x)) * layer.up_proj(x))
