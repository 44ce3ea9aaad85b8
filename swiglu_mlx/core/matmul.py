"""Matrix products, each by the best route that the device has.

A result may be in a wider dtype than its operands, so round it once at the end.

``experts`` is None for one matrix. Otherwise there is one matrix per expert, the input has shape
(rows, 1, width), and ``experts`` holds each row's expert, in ascending order.
"""

from typing import Any

import mlx.core as mx

from .. import device
from ..device import cpu
from ..transforms.switches import exportable


def at_least_float32(x: mx.array) -> mx.array:
    return x.astype(mx.float32) if x.dtype.size < 4 else x


def as_rows(x: mx.array) -> mx.array:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def matmul(
    x: mx.array, matrix: mx.array, experts: mx.array | None, plus: mx.array | None = None
) -> mx.array:
    """``x @ matrix + plus``."""
    x = cpu.widened(x, matrix)
    dtype = mx.result_type(x, matrix)
    x, matrix = x.astype(dtype), matrix.astype(dtype)
    if plus is not None and device.is_cpu():
        plus = plus.astype(mx.result_type(plus, dtype))
    if experts is not None:
        product = mx.gather_mm(x, matrix, rhs_indices=experts, sorted_indices=True)
    elif plus is not None and plus.dtype == dtype and not exportable.is_on():
        # Not in eval mode: addmm's vmap and shapeless export go wrong where an add's do not.
        product, plus = mx.addmm(plus, x, matrix), None
    else:
        product = x @ matrix
    product = cpu.paced(product, terms=x.shape[-1])
    # On a GPU this is one pass, where addmm would first need a wider copy of ``plus``.
    return product if plus is None else plus + product.astype(plus.dtype)


def quantized_matmul(
    x: mx.array, packed: Any, experts: mx.array | None, transpose: bool, format: dict[str, Any]
) -> mx.array:
    """``x @ matrix`` or ``x @ matrix.T``, where ``packed`` is its codes, scales and biases."""
    codes, scales, biases = packed
    if device.converting_pays(x, codes):
        matrix = dequantized(codes, scales, biases, **format)
        return matmul(x, matrix.swapaxes(-1, -2) if transpose else matrix, experts)
    if experts is None:
        return mx.quantized_matmul(x, codes, scales, biases, transpose, **format)
    return mx.gather_qmm(
        x, codes, scales, biases, None, experts, transpose, sorted_indices=True, **format
    )


def dequantized(
    weight: mx.array, scales: mx.array, biases: mx.array | None, **format: Any
) -> mx.array:
    """``mx.dequantize`` to float32."""
    if biases is None:  # bfloat16 is exact, and mx.compile would confuse two dtypes of one weight
        return mx.dequantize(weight, scales, **format).astype(mx.float32)
    scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    if format["bits"] == 4 and device.is_cpu():
        return cpu.dequantize_4_bits(weight, scales, biases)
    return mx.dequantize(weight, scales, biases, **format)


def weight_grad(weight: mx.array, x: mx.array, d_y: mx.array, experts: mx.array | None) -> mx.array:
    """``d_y.T @ x`` over all rows, or over the rows of each expert."""
    d_y = as_rows(cpu.widened(d_y, weight))
    x = as_rows(x.astype(d_y.dtype))
    if experts is None:
        return cpu.paced(d_y.T @ x, terms=len(x))
    sizes = mx.zeros(len(weight), mx.uint32).at[experts].add(1)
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
