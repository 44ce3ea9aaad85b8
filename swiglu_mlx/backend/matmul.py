"""The matrix products of a projection, for one matrix or for one matrix per expert.

``experts`` is None for one matrix. Otherwise the input has shape (rows, 1, width), and ``experts``
holds each row's expert, in ascending order.
"""

from typing import Any

import mlx.core as mx

from . import device
from .autodiff import delayed_until, paced

# With fewer rows per matrix, converting it to float32 can cost more than BLAS saves.
MIN_ROWS_TO_WIDEN = 4
MIN_ROWS_TO_DEQUANTIZE = 32
MIN_PRODUCTS_TO_PACE = 2**28  # a few milliseconds, which hide its cost


def blas_pays(x: mx.array, weight: mx.array) -> bool:
    """Whether to multiply ``x`` by ``weight`` in float32. On the CPU, only that reaches BLAS."""
    matrices = len(weight) if weight.ndim == 3 else 1
    rows = MIN_ROWS_TO_DEQUANTIZE if weight.dtype == mx.uint32 else MIN_ROWS_TO_WIDEN
    return x.size >= rows * matrices * x.shape[-1] and device.runs_on_fast_blas()


def widened(x: mx.array, weight: mx.array, dtype: mx.Dtype | None = None) -> mx.array:
    """``x`` ready for a product with ``weight`` that is wanted in ``dtype``, or else in its own."""
    dtype = dtype or x.dtype
    return x.astype(mx.float32 if dtype.size < 4 and blas_pays(x, weight) else dtype)


def at_least_float32(x: mx.array) -> mx.array:
    return x.astype(mx.float32) if x.dtype.size < 4 else x


def as_rows(x: mx.array) -> mx.array:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def like(array: mx.array, other: mx.array) -> mx.array:
    """``array`` in the dtype of ``other``, converted no sooner, and for this one use.

    ``mx.compile`` would otherwise hold the forward pass's conversion for the backward pass.
    """
    return array if array.dtype == other.dtype else delayed_until(array, other).astype(other.dtype)


def dequantized(
    weight: mx.array, scales: mx.array, biases: mx.array | None, **format: Any
) -> mx.array:
    """``mx.dequantize`` to float32."""
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    if biases is None or format["bits"] != 4 or device.gpu_backend():
        return mx.dequantize(weight, scales, biases, dtype=mx.float32, **format)
    # On the CPU it is faster to look up both codes of a byte at once, as a pair of floats.
    byte = mx.arange(256)
    pairs = mx.stack([byte % 16, byte // 16], axis=1).astype(mx.float32).view(mx.uint64)
    codes = mx.take_along_axis(pairs.flatten(), weight.view(mx.uint8).flatten(), 0).view(mx.float32)
    groups = codes.reshape(*scales.shape, -1)
    return (groups * scales[..., None] + biases[..., None]).flatten(-2)


def matmul(
    x: mx.array, matrix: mx.array, experts: mx.array | None, plus: mx.array | None = None
) -> mx.array:
    """``x @ matrix + plus``."""
    if experts is None:
        y = x @ matrix if plus is None else mx.addmm(plus, x, matrix)
        return _paced_if_long(y, terms=x.shape[-1])
    dtype = x.dtype
    if mx.default_device() == mx.cpu:  # where gather_mm takes only float32
        x = at_least_float32(x)
    y = mx.gather_mm(x, like(matrix, x), rhs_indices=experts, sorted_indices=True).astype(dtype)
    return y if plus is None else y + plus


def quantized_matmul(
    x: mx.array, experts: mx.array | None, *packed: Any, **options: Any
) -> mx.array:
    if experts is None:
        return mx.quantized_matmul(x, *packed, **options)
    options.update(rhs_indices=experts, sorted_indices=True)
    return mx.gather_qmm(x, *packed, **options)


def weight_grad(x: mx.array, d_y: mx.array, experts: mx.array | None, count: int) -> mx.array:
    """``d_y.T @ x`` over all rows, or over the rows of each of ``count`` experts."""
    x, d_y = as_rows(x), as_rows(d_y)
    if experts is None:
        return _paced_if_long(d_y.T @ x, terms=len(x))
    sizes = mx.zeros(count, mx.uint32).at[experts].add(1)
    ends = mx.cumsum(sizes)
    return mx.segmented_mm(d_y.T, x, mx.stack([ends - sizes, ends], axis=1))


def bias_rows(bias: mx.array, experts: mx.array | None) -> mx.array:
    return bias if experts is None else mx.expand_dims(bias[experts], -2)


def bias_grad(bias: mx.array | None, d_y: mx.array, experts: mx.array | None) -> mx.array | None:
    if bias is None:
        return None
    rows = at_least_float32(as_rows(d_y))  # a half-precision sum of many rows would stall
    if experts is None:
        return rows.sum(0).astype(bias.dtype)
    return mx.zeros(bias.shape, rows.dtype).at[experts].add(rows).astype(bias.dtype)


def _paced_if_long(product: mx.array, terms: int) -> mx.array:
    long = product.size * terms >= MIN_PRODUCTS_TO_PACE
    return paced(product) if long and device.gpu_backend() is None else product
