"""The gate in MLX ops, which every transform can see through."""

import mlx.core as mx

from .activations import Activation


def plain(activation: Activation, *inputs: mx.array) -> list[mx.array]:
    """Map ``(gate, up)`` to ``[h]``, or ``(gate, up, d_h)`` to ``[h, d_gate, d_up]``.

    The work is done in float32 or wider, and each result is rounded once.
    """
    dtype = mx.result_type(*inputs)
    wide = mx.float64 if dtype == mx.float64 else mx.float32
    gate, up, *d_h = (array.astype(wide) for array in inputs)
    h, dh_dgate, dh_dup = activation.ops(gate, up)
    outputs = [h, d_h[0] * dh_dgate, d_h[0] * dh_dup] if d_h else [h]
    return [output.astype(dtype) for output in outputs]
