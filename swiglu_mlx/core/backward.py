"""The lean backward pass of a gated MLP. With T tokens, width D and hidden width H:

    forward                                backward
    gate = x @ W_gate.T     T x H, held    d_h      = d_out @ W_down
    up   = x @ W_up.T       T x H, held    d_gate   = d_h * up * act'(gate)
    h    = act(gate) * up   T x H          d_up     = d_h * act(gate)
    out  = h @ W_down.T     T x D          d_W_down = d_out.T @ h
                                           d_W_gate = d_gate.T @ x
                                           d_W_up   = d_up.T @ x
                                           d_x      = d_gate @ W_gate + d_up @ W_up

Autodiff would also hold h, act(gate) and the activation's own steps. All of those follow from gate
and up, element by element, so the pass that gives d_gate and d_up computes h again.

The MLP is ``multiply`` for gate and for up, and then ``gate_and_multiply``. Autodiff adds the two
terms of d_x. For a projection with the matrix W (projections.py has the other kinds):

    forward(x)          = x @ W.T
    input_grad(d_y)     = d_y @ W
    param_grads(x, d_y) = d_y.T @ x

MLX is lazy, so a gradient that nobody asks for, such as a frozen weight's, costs nothing.
"""

from typing import Any

import mlx.core as mx

from .. import device
from ..gate import Activation, gate_backward, gate_forward
from ..transforms.autodiff import is_floating, with_vjp, with_vjp_apart
from ..transforms.ordering import delayed_until
from ..transforms.trees import arrays_in
from .matmul import matmul
from .projections import Dense, LoRA, Products, Projection


def multiply(projection: Projection, x: mx.array) -> Products:
    """The gate or the up projection of ``x``. Holds ``x``."""

    def forward(projection: Projection, x: mx.array) -> Products:
        return projection.forward(x)

    def backward(projection: Projection, x: mx.array, d_y: Products) -> tuple[Any, ...]:
        projection, x = _hidden_from_compile((projection, x), d_y)
        d_x = projection.input_grad(d_y).astype(x.dtype)
        d_weights = projection.param_grads(x, d_y)
        return d_weights, d_x

    if isinstance(projection, LoRA) and _converts_nothing(projection, x):
        return _multiply_adapted(projection, x)
    return with_vjp_apart(forward, backward, projection, x)


def gate_and_multiply(
    activation: Activation, down: Projection, gate: mx.array, up: mx.array
) -> Products:
    """The down projection of ``h``. Holds ``gate`` and ``up``."""

    def forward(down: Projection, gate: mx.array, up: mx.array) -> Products:
        h = gate_forward(activation, gate, up)
        return down.forward(h)

    def backward(down: Projection, gate: mx.array, up: mx.array, d_out: Products) -> Any:
        down, gate, up = _hidden_from_compile((down, gate, up), d_out)
        d_h = down.input_grad(d_out).astype(gate.dtype)
        h, d_gate, d_up = gate_backward(activation, gate, up, d_h)
        d_weights = down.param_grads(h, d_out)
        return d_weights, d_gate, d_up

    return with_vjp_apart(forward, backward, down, gate, up)


def _converts_nothing(lora: LoRA, x: mx.array) -> bool:
    """Whether the matmuls of ``lora`` take ``x`` and the weights just as they are."""
    if lora.key is not None or lora.a.experts is not None or device.traits().has_slow_matmuls:
        return False
    return all(array.dtype == x.dtype for array in arrays_in(lora) if is_floating(array))


def _multiply_adapted(lora: LoRA, x: mx.array) -> Products:
    """``multiply`` in a smaller graph: autodiff takes the base, for which it holds only ``x``."""

    def backward(a: Dense, x: mx.array, d_outputs: Products) -> Any:
        d_x_by_base, d_low = d_outputs
        return a.param_grads(x, d_low), matmul(d_low, a.weight, None, plus=d_x_by_base)

    x, low = with_vjp(lambda a, x: (x, a.forward(x)), backward, lora.a, x)
    return lora.base.forward(x), low


def _hidden_from_compile(inputs: Any, d_outputs: Products) -> Any:
    """The same inputs. Without this, ``mx.compile`` would notice what we compute from them again,
    such as h, and hold the forward pass's result instead."""
    return delayed_until(inputs, arrays_in(d_outputs)[0])
