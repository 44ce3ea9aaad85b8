"""The gate, ``h = activation(gate) * up``, by the fastest route that the device has."""

from collections.abc import Callable
from functools import cache, partial

import mlx.core as mx

from .. import device
from ..transforms.autodiff import with_vjp
from ..transforms.ordering import barrier
from ..transforms.switches import exportable
from . import kernels, ops
from .activations import ACTIVATIONS as ACTIVATIONS
from .activations import Activation


def matched(gate: mx.array, up: mx.array) -> list[mx.array]:
    """Both arrays in one shape and dtype, which the functions below need."""
    if gate.shape == up.shape and gate.dtype == up.dtype:
        return [gate, up]
    dtype = mx.result_type(gate, up)
    return list(mx.broadcast_arrays(gate.astype(dtype), up.astype(dtype)))


def gate_forward(activation: Activation, gate: mx.array, up: mx.array) -> mx.array:
    """Return h."""

    def backward(gate: mx.array, up: mx.array, d_outputs: list[mx.array]) -> list[mx.array]:
        return gate_backward(activation, *barrier([gate, up, *d_outputs]))[1:]

    plain = partial(ops.plain, activation)
    return with_vjp(_route(activation, gate), backward, gate, up, plain=plain)[0]


def gate_backward(
    activation: Activation, gate: mx.array, up: mx.array, d_h: mx.array
) -> list[mx.array]:
    """Return h, d_gate and d_up, from one pass."""
    plain = partial(ops.plain, activation)

    def second_order(gate: mx.array, up: mx.array, d_h: mx.array, cotangents: list) -> list:
        return mx.vjp(plain, [gate, up, d_h], cotangents)[1]

    return with_vjp(_route(activation, gate), second_order, gate, up, d_h, plain=plain)


def exportable_gate(activation: Activation, gate: mx.array, up: mx.array) -> mx.array:
    """Return h, with no custom function, so that it exports and compiles shapeless."""
    return _compiled_ops(activation, device.table_pays(gate))(gate, up)


@cache
def _compiled_ops(activation: Activation, _uses_table: bool) -> Callable[..., mx.array]:
    """A shapeless function keeps the route of its first call, so each route has its own."""

    def hidden(gate: mx.array, up: mx.array) -> mx.array:
        with exportable():
            return ops.plain(activation, gate, up)[0]

    return mx.compile(hidden, shapeless=True)


def kernel_backend(activation: Activation, dtype: mx.Dtype) -> str | None:
    """The back end whose kernels serve this gate on the current device, or None for MLX ops."""
    backend = device.gpu_backend()
    if backend and dtype != mx.float64 and kernels.passes_trial(backend, activation, dtype):
        return backend
    return None


def _route(activation: Activation, gate: mx.array) -> Callable[..., list[mx.array]]:
    if gate.size >= kernels.MIN_SIZE and (backend := kernel_backend(activation, gate.dtype)):
        return partial(kernels.launch, backend, activation)
    return partial(ops.plain, activation)
