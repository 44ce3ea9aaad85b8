"""The matrix products of a projection, for one matrix or for one matrix per expert.

``experts`` is None for one matrix. Otherwise the input has shape (rows, 1, width), and ``experts``
holds each row's expert, in ascending order.
"""

from typing import Any

import mlx.core as mx

from . import device
from .autodiff import after

# With fewer rows, converting a weight to float32 costs more than BLAS saves.
BLAS_MIN_ROWS = 2


def blas_pays(x: mx.array) -> bool:
    """Whether to multiply ``x`` in float32. On the CPU, only that reaches BLAS."""
    return (
        x.size >= BLAS_MIN_ROWS * x.shape[-1]
        and device.gpu_backend() is None
        and device.has_fast_blas()
    )


def widened(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """``x`` ready for products whose result is wanted in ``dtype``."""
    return x.astype(mx.float32 if dtype.size < 4 and blas_pays(x) else dtype)


def like(weight: mx.array, x: mx.array) -> mx.array:
    """``weight`` in the dtype of ``x``, converted for this one use and no sooner."""
    return weight if weight.dtype == x.dtype else after(weight, x).astype(x.dtype)


def matmul(
    x: mx.array, matrix: mx.array, experts: mx.array | None, plus: mx.array | None = None
) -> mx.array:
    """``x @ matrix + plus``."""
    if experts is None:
        return x @ matrix if plus is None else mx.addmm(plus, x, matrix)
    y = mx.gather_mm(x, matrix, rhs_indices=experts, sorted_indices=True)
    return y if plus is None else y + plus


def quantized_matmul(
    x: mx.array, *packed: mx.array | None, experts: mx.array | None, **options: Any
) -> mx.array:
    if experts is None:
        return mx.quantized_matmul(x, *packed, **options)
    return mx.gather_qmm(x, *packed, rhs_indices=experts, sorted_indices=True, **options)


def weight_grad(x: mx.array, d_y: mx.array, experts: mx.array | None, count: int) -> mx.array:
    """``d_y.T @ x`` over all rows, or over the rows of each of ``count`` experts."""
    x, d_y = x.reshape(-1, x.shape[-1]), d_y.reshape(-1, d_y.shape[-1])
    if experts is None:
        return d_y.T @ x
    sizes = mx.zeros(count, mx.uint32).at[experts].add(1)
    ends = mx.cumsum(sizes)
    return mx.segmented_mm(d_y.T, x, mx.stack([ends - sizes, ends], axis=1))


def bias_rows(bias: mx.array, experts: mx.array | None) -> mx.array:
    return bias if experts is None else mx.expand_dims(bias[experts], -2)


def bias_grad(bias: mx.array | None, d_y: mx.array, experts: mx.array | None) -> mx.array | None:
    if bias is None:
        return None
    # A half-precision sum of many rows would stall.
    rows = d_y.reshape(-1, d_y.shape[-1]).astype(mx.result_type(d_y.dtype, mx.float32))
    if experts is None:
        return rows.sum(0).astype(bias.dtype)
    return mx.zeros(bias.shape, rows.dtype).at[experts].add(rows).astype(bias.dtype)
