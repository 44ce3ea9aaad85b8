"""Multiply half-precision arrays by an adapter's float32 factors, without float32 copies.

Rounding the factors would add a fifth to the error. So on a GPU each is rounded twice, once nudged
up and once down, which doubles the rank. The two errors mostly cancel. A GPU's matmul works in
blocks wider than such ranks, so the second copy should cost next to nothing.
"""

import mlx.core as mx

from .. import device
from ..transforms.autodiff import with_vjp
from .matmul import as_rows, matmul


def adapter_factors(
    a: mx.array, b: mx.array, scale: float, input_dtype: mx.Dtype
) -> tuple[mx.array, mx.array, float]:
    """The same update ``scale * b @ a``, in the form that multiplies such an input best."""
    dtype = mx.result_type(input_dtype, a, b)
    if (input_dtype, dtype) == (mx.bfloat16, mx.float32) and _doubling_pays(b):
        return _doubled(a, 1), _doubled(b.swapaxes(-1, -2), scale / 2).swapaxes(-1, -2), 1
    return a.astype(dtype), b.astype(dtype), scale


def add_update(
    base: mx.array, low: mx.array, b: mx.array, scale: float, experts: mx.array | None
) -> mx.array:
    """``base + scale * low @ b.T``"""
    if (base.dtype, b.dtype) == (mx.float16, mx.float32) and experts is None and _doubling_pays(b):
        return _add_in_float16(base, low, b, scale)
    if scale != 1:
        b = scale * b  # far smaller than the update
    return matmul(low, b.swapaxes(-1, -2), experts, plus=base)


def _doubling_pays(b: mx.array) -> bool:
    return b.shape[-1] <= device.traits().max_rank_to_double


def _rounded_twice(array: mx.array, scale: float, dtype: mx.Dtype, axis: int) -> mx.array:
    """``scale * array`` in ``dtype``, nudged up and then down, joined along a negative ``axis``."""
    nudge = 0.175 * mx.finfo(dtype).eps  # about a quarter of the gap between two of its numbers
    scales = mx.array([scale * (1 + nudge), scale * (1 - nudge)]).reshape(2, *[1] * -axis)
    return (scales * mx.expand_dims(array, axis - 1)).astype(dtype).flatten(axis - 1, axis)


def _doubled(factor: mx.array, scale: float) -> mx.array:
    """``scale * factor``, (..., rank, width), as (..., 2 * rank, width) in bfloat16."""

    def forward(factor: mx.array) -> mx.array:
        return _rounded_twice(factor, scale, mx.bfloat16, axis=-2)

    def backward(factor: mx.array, d_both: mx.array) -> mx.array:  # a launch fewer than autodiff
        first, second = mx.split(d_both, 2, axis=-2)
        return (scale * (first.astype(mx.float32) + second)).astype(factor.dtype)

    return with_vjp(forward, backward, factor)


def _add_in_float16(base: mx.array, low: mx.array, b: mx.array, scale: float) -> mx.array:
    """Only the value is taken in float16, which has too little range for the factors' gradients."""

    def forward(base: mx.array, low: mx.array, b: mx.array) -> mx.array:
        low = _rounded_twice(low, 1, mx.float16, axis=-1)
        b = _rounded_twice(b, scale / 2, mx.float16, axis=-1)
        return mx.addmm(base, low, b.T)

    def backward(_: mx.array, low: mx.array, b: mx.array, d_y: mx.array) -> tuple[mx.array, ...]:
        d_update = scale * d_y.astype(mx.float32)
        return d_y, d_update @ b, as_rows(d_update).T @ as_rows(low)

    return with_vjp(forward, backward, base, low, b)
