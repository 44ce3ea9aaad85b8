"""Compare ``SwiGLU`` with the same weights under plain autodiff. Needs only MLX."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import device
from ..gate import ACTIVATIONS, kernel_backend
from ..layer import SwiGLU
from ..transforms.trees import arrays_in, map_arrays
from .measure import cost, held_bytes, relative_error
from .process import blas_is_slow, without_tf32

DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
LAYERS = ("plain", "default", "recompute")


class Shape(NamedTuple):
    layers: int
    tokens: int
    dims: int
    hidden_dims: int


# Every shape here must be large enough for `mlp.lean_pays`.
AWKWARD_SHAPE = Shape(1, 523, 129, 139)
# Cost is measured on a stack. A model holds arrays for every layer, but works in one at a time.
GPU_SHAPE = Shape(8, 8192, 512, 1408)
CPU_SHAPE = Shape(12, 1024, 64, 176)


def compare() -> dict[str, Any]:
    shape = GPU_SHAPE if device.gpu_backend() else CPU_SHAPE
    return {
        **without_tf32(_judge),  # its errors would hide ours
        "shape": shape._asdict(),
        "steps": [
            _measure(name, dtype, shape) for dtype in ("float32", "bfloat16") for name in LAYERS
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
    shape = AWKWARD_SHAPE
    inputs = _inputs(dtype, shape)
    problems = {
        name: (_layer(name, dtype, shape, bias=True, tile=shape.tokens // 4), *inputs)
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


def _measure(name: str, dtype: str, shape: Shape) -> dict[str, Any]:
    step = stack_step(name, dtype, shape)
    held = held_bytes(step)
    runs = 1 if blas_is_slow() else 2  # the first also warms up, which a slow BLAS dwarfs
    return {"dtype": dtype, "layer": name, "held_bytes": held, **cost(step, runs)}


def stack_step(name: str, dtype: str, shape: Shape) -> Callable[[], Any]:
    """Forward and backward through a stack of layers, each with a norm and a residual."""
    stack = nn.Sequential(*(_layer(name, dtype, shape, seed) for seed in range(shape.layers)))
    inputs = _inputs(dtype, shape)
    gain = mx.ones(shape.dims, DTYPES[dtype])
    mx.eval(stack.state, inputs, gain)

    def forward(stack: nn.Sequential, x: mx.array) -> mx.array:
        for layer in stack.layers:
            x = x + _forward(name)(layer, mx.fast.rms_norm(x, gain, 1e-5))
        return x

    return partial(_step, forward, stack, *inputs)


def _layer(
    name: str, dtype: str, shape: Shape, seed: int = 0, bias: bool = False, tile: int | None = None
) -> SwiGLU:
    """A layer whose weights are the same for every ``name``."""
    options: Any = {"recompute": True, "tile_tokens": tile} if name == "recompute" else {}
    layer = SwiGLU(shape.dims, shape.hidden_dims, bias, key=mx.random.key(seed), **options)
    layer.set_dtype(DTYPES[dtype])
    return layer


def _inputs(dtype: str, shape: Shape) -> tuple[mx.array, mx.array]:
    """An input, and a gradient for the output."""
    x, d_out = mx.random.normal((2, shape.tokens, shape.dims), key=mx.random.key(1))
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
