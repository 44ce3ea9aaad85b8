"""The gate in MLX ops. Each function maps ``(gate, up)`` to ``[h]``, and
``(gate, up, d_h)`` to ``[h, d_gate, d_up]``, with float32 or wider inside."""

import math

import mlx.core as mx

from .activations import Activation, Sigmoid


def plain(activation: Activation, *inputs: mx.array) -> list[mx.array]:
    """The form that every transform can see through."""
    return _evaluate(activation, mx.sigmoid, *inputs)


def fast(activation: Activation, *inputs: mx.array) -> list[mx.array]:
    """The form for the CPU. Not for autodiff, which gives NaN where the power overflows."""
    return _evaluate(activation, _sigmoid_by_power, *inputs)


def _sigmoid_by_power(x: mx.array) -> mx.array:
    # On the CPU, mx.power is three times as fast as mx.exp, and four times as mx.sigmoid.
    return mx.reciprocal(1 + mx.power(1 / math.e, x))


def _evaluate(activation: Activation, sigmoid: Sigmoid, *inputs: mx.array) -> list[mx.array]:
    dtype = mx.result_type(*inputs)
    wide = mx.float64 if dtype == mx.float64 else mx.float32
    gate, up, *d_h = (array.astype(wide) for array in inputs)
    h, dh_dgate, dh_dup = activation.ops(gate, up, sigmoid)
    outputs = [h, d_h[0] * dh_dgate, d_h[0] * dh_dup] if d_h else [h]
    return [output.astype(dtype) for output in outputs]
