"""Multiply half-precision arrays by an adapter's float32 factors, without float32 copies.

Rounding the factors would add a fifth to the error. So on a GPU each is rounded twice, once nudged
up and once down, which doubles the rank. The two errors mostly cancel. A GPU's matmul works in
blocks wider than such ranks, so the second copy should cost next to nothing.
"""

from functools import lru_cache

import mlx.core as mx

from .. import device
from ..transforms.autodiff import with_vjp
from .matmul import as_rows, matmul


def adapter_factors(
    a: mx.array, b: mx.array, scale: float, input_dtype: mx.Dtype
) -> tuple[mx.array, mx.array, float]:
    """The same update ``scale * (x @ a.T) @ b``, in the form that multiplies such an x best."""
    dtype = mx.result_type(input_dtype, a, b)
    if (input_dtype, dtype) == (mx.bfloat16, mx.float32) and _doubling_pays(b):
        return *_doubled(a, b, scale), 1
    return a.astype(dtype), b.astype(dtype), scale


def to_low_rank(x: mx.array, a: mx.array, experts: mx.array | None) -> mx.array:
    """``x @ a.T``"""
    if _suits_float16(x, a, experts):
        return _sum_of_halves(x @ _rounded_twice(a, 1 / 2, mx.float16).T, axis=-1)
    return matmul(x.astype(a.dtype), a.swapaxes(-1, -2), experts)


def add_update(
    base: mx.array, low: mx.array, b: mx.array, scale: float, experts: mx.array | None
) -> mx.array:
    """``base + scale * low @ b``"""
    if _suits_float16(base, b, experts):
        return _add_in_float16(base, low, b, scale)
    if scale != 1:
        b = scale * b  # far smaller than the update
    return matmul(low, b, experts, plus=base)


def _suits_float16(x: mx.array, factor: mx.array, experts: mx.array | None) -> bool:
    is_mixed = (x.dtype, factor.dtype) == (mx.float16, mx.float32)
    return is_mixed and experts is None and _doubling_pays(factor)


def _doubling_pays(factor: mx.array) -> bool:
    return factor.shape[-2] <= device.traits().max_rank_to_double


def _rounded_twice(array: mx.array, scale: float, dtype: mx.Dtype, axis: int = -2) -> mx.array:
    """``scale * array`` in ``dtype``, nudged up and then down, joined along a negative ``axis``."""
    if array.ndim > -axis:
        array = mx.expand_dims(array, axis - 1)
    return (_nudged(scale, dtype, axis) * array).astype(dtype).flatten(axis - 1, axis)


@lru_cache
def _nudged(scale: float, dtype: mx.Dtype, axis: int) -> mx.array:
    """Kept, as a compiled graph would otherwise hold a GPU buffer for each use."""
    nudge = 0.175 * mx.finfo(dtype).eps  # about a quarter of the gap between two of its numbers
    up, down = [scale * (1 + nudge)], [scale * (1 - nudge)]
    return mx.array([up, down] if axis == -1 else [[up], [down]])


def _doubled(a: mx.array, b: mx.array, scale: float) -> tuple[mx.array, mx.array]:
    """Both factors, (..., rank, width), as (..., 2 * rank, width) in bfloat16."""

    def forward(a: mx.array, b: mx.array) -> tuple[mx.array, mx.array]:
        return _rounded_twice(a, 1, mx.bfloat16), _rounded_twice(b, scale / 2, mx.bfloat16)

    def backward(a: mx.array, b: mx.array, d_doubled: tuple[mx.array, mx.array]) -> list[mx.array]:
        d_a, d_b = map(_sum_of_halves, d_doubled)  # each a launch fewer than autodiff's
        return [d_a.astype(a.dtype), (scale / 2 * d_b).astype(b.dtype)]

    return with_vjp(forward, backward, a, b)


def _sum_of_halves(doubled: mx.array, axis: int = -2) -> mx.array:
    first, second = mx.split(doubled, 2, axis=axis)
    return first.astype(mx.float32) + second


def _add_in_float16(base: mx.array, low: mx.array, b: mx.array, scale: float) -> mx.array:
    """Only the value is taken in float16, which has too little range for the factors' gradients."""

    def forward(base: mx.array, low: mx.array, b: mx.array) -> mx.array:
        low = _rounded_twice(low, 1, mx.float16, axis=-1)
        return mx.addmm(base, low, _rounded_twice(b, scale / 2, mx.float16))

    def backward(_: mx.array, low: mx.array, b: mx.array, d_y: mx.array) -> tuple[mx.array, ...]:
        d_update = scale * d_y.astype(mx.float32)
        return d_y, d_update @ b.T, as_rows(low).T @ as_rows(d_update)

    return with_vjp(forward, backward, base, low, b)
