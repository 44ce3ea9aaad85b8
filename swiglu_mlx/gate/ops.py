"""The gate in MLX ops. Each function maps ``(gate, up)`` to ``[h]``, and
``(gate, up, d_h)`` to ``[h, d_gate, d_up]``, with float32 or wider inside."""

import math
from functools import reduce
from typing import Any

import mlx.core as mx

from .activations import Activation, Sigmoid

# A minimax fit of 2**x on [-0.5, 0.5], highest power first. Its relative error is under 1e-7.
_EXP2_NEAR_ZERO: tuple[Any, ...] = (0.001326473, 0.009671513, 0.05550734, 0.2402224, 0.693147, 1)
MIN_POLYNOMIAL_SIZE = 2**16  # below this, its many ops cost more than they save


def plain(activation: Activation, *inputs: mx.array) -> list[mx.array]:
    """The form that every transform can see through."""
    return _evaluate(activation, mx.sigmoid, *inputs)


def fast(activation: Activation, *inputs: mx.array) -> list[mx.array]:
    """The form for the CPU. Autodiff cannot see through it."""
    return _evaluate(activation, _cheap_sigmoid, *inputs)


def _cheap_sigmoid(x: mx.array) -> mx.array:
    # On the CPU, mx.sigmoid costs as much as a hundred multiplications, and mx.power as twenty.
    if x.dtype == mx.float64 or x.size < MIN_POLYNOMIAL_SIZE:
        return mx.reciprocal(1 + mx.power(1 / math.e, x))
    return mx.reciprocal(1 + _exp2(-math.log2(math.e) * x))


def _exp2(x: mx.array) -> mx.array:
    """``2**x``: the nearest integer becomes a float32's exponent field, and 128 gives inf."""
    x = mx.clip(x, -126, 128)
    biased = (x + 127.5).astype(mx.int32)
    fraction = x - (biased - 127).astype(mx.float32)
    polynomial = reduce(lambda total, term: total * fraction + term, _EXP2_NEAR_ZERO)
    return polynomial * (biased * 2**23).view(mx.float32)


def _evaluate(activation: Activation, sigmoid: Sigmoid, *inputs: mx.array) -> list[mx.array]:
    dtype = mx.result_type(*inputs)
    wide = mx.float64 if dtype == mx.float64 else mx.float32
    gate, up, *d_h = (array.astype(wide) for array in inputs)
    h, dh_dgate, dh_dup = activation.ops(gate, up, sigmoid)
    outputs = [h, d_h[0] * dh_dgate, d_h[0] * dh_dup] if d_h else [h]
    return [output.astype(dtype) for output in outputs]
