"""What a gated MLP holds for its backward pass, and the order of that pass.

With T tokens, width D and hidden width H:

    forward                                  backward
    gate = gate_proj(x)       T x H  held    d_h = d_out @ W_down
    up   = up_proj(x)         T x H  held    h, d_gate, d_up = one pass over gate, up and d_h
    h    = act(gate) * up     T x H          d_W_down = d_out.T @ h
    out  = down_proj(h)       T x D          d_W_gate = d_gate.T @ x;  d_W_up = d_up.T @ x
                                             d_x = d_gate @ W_gate + d_up @ W_up
"""

from typing import Any

import mlx.core as mx

from ..backend.autodiff import barrier, with_vjp
from ..backend.matmul import like, widened
from ..gate import Activation, gate_backward, gate_forward
from .projections import Projection


def project(projection: Projection, x: mx.array) -> mx.array:
    """``projection`` of ``x``. Holds ``x``."""

    def backward(projection: Projection, x: mx.array, d_y: mx.array) -> tuple[Any, ...]:
        d_y = widened(d_y, projection.weight)
        d_x = projection.input_grad(d_y)
        return projection.param_grads(like(x, d_y), d_y), d_x.astype(x.dtype)

    return with_vjp(_forward, backward, projection, x)


def gate_and_project(
    activation: Activation, down: Projection, gate: mx.array, up: mx.array
) -> mx.array:
    """``down`` of the gated value. Holds ``gate`` and ``up``."""

    def forward(down: Projection, gate: mx.array, up: mx.array) -> mx.array:
        return _forward(down, gate_forward(activation, gate, up))

    def backward(down: Projection, gate: mx.array, up: mx.array, d_out: mx.array) -> Any:
        gate, up, d_out = barrier([gate, up, d_out])  # or mx.compile would hold the forward's h
        d_out = widened(d_out, down.weight)
        d_h = down.input_grad(d_out).astype(gate.dtype)
        h, d_gate, d_up = gate_backward(activation, gate, up, d_h)
        return down.param_grads(h.astype(d_out.dtype), d_out), d_gate, d_up

    return with_vjp(forward, backward, down, gate, up)


def _forward(projection: Projection, x: mx.array) -> mx.array:
    dtype = projection.output_dtype(x)
    return projection.forward(widened(x, projection.weight, dtype)).astype(dtype)
