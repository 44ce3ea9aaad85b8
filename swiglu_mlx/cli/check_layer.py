"""Compare one ``SwiGLU`` with the same weights under plain autodiff. Needs only MLX."""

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

DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
LAYERS = ("plain", "lean", "recompute")
# Tokens, width and hidden width. Every shape here must be large enough for `mlp.lean_pays`.
AWKWARD_SHAPE = (523, 129, 139)


def compare() -> dict[str, Any]:
    shape = _timed_shape()
    errors = [row for dtype in DTYPES for row in _errors(dtype)]
    failed = _failed_kernels()
    return {
        "failed_kernels": failed,
        "errors": errors,
        "shape": dict(zip(("tokens", "dims", "hidden_dims"), shape, strict=True)),
        "steps": [
            _cost(name, dtype, shape) for dtype in ("float32", "bfloat16") for name in LAYERS
        ],
        "ok": all(row["ok"] for row in errors) and not failed,
    }


def _failed_kernels() -> list[str]:
    if device.gpu_backend() is None:
        return []
    variants = product(ACTIVATIONS, DTYPES)
    return [f"{a} {d}" for a, d in variants if not kernel_backend(ACTIVATIONS[a], DTYPES[d])]


def _errors(dtype: str) -> list[dict[str, Any]]:
    problems = {name: _problem(name, dtype, AWKWARD_SHAPE, bias=True) for name in LAYERS}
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
    step = partial(_step, _forward(name), *_problem(name, dtype, shape, bias=False))
    peak = peak_bytes(step)  # also warms up
    return {
        "dtype": dtype,
        "layer": name,
        "seconds": seconds(step, repeats=5 if device.gpu_backend() else 2),
        "held_bytes": held_bytes(step),
        "peak_bytes": peak,
    }


def _timed_shape() -> tuple[int, int, int]:
    if device.gpu_backend():
        return 4096, 1024, 2816
    return (512, 256, 704) if device.has_fast_blas() else (512, 128, 352)


def _problem(
    name: str, dtype: str, shape: tuple[int, int, int], bias: bool
) -> tuple[SwiGLU, mx.array, mx.array]:
    """A layer, its input and its output's gradient, with the same numbers for every ``name``."""
    tokens, dims, hidden_dims = shape
    options: Any = {"recompute": True, "tile_tokens": tokens // 4} if name == "recompute" else {}
    layer = SwiGLU(dims, hidden_dims, bias, key=mx.random.key(0), **options)
    layer.set_dtype(DTYPES[dtype])
    x, d_out = (mx.random.normal((tokens, dims), key=mx.random.key(seed)) for seed in (1, 2))
    problem = layer, (3 * x).astype(DTYPES[dtype]), d_out.astype(DTYPES[dtype])
    mx.eval(problem)
    return problem


def _step(
    forward: Callable[..., mx.array], layer: SwiGLU, x: mx.array, d_out: mx.array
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
