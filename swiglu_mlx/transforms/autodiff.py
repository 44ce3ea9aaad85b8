"""Custom gradients that hold under every transform. docs/design.md has the reasons."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import mlx.core as mx

from .switches import in_backward_pass
from .trees import arrays_in, map_arrays, structure_of, with_arrays

Arrays = list[mx.array]


def is_floating(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)


def with_vjp(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *inputs: Any,
    plain: Callable[..., Any] | None = None,
) -> Any:
    """Return ``forward(*inputs)``, with the gradient ``backward(*inputs, d_output)``.

    An array that ``forward`` captures gets a silent zero gradient, so pass all in ``inputs``.
    ``backward`` must return one array for each array there, in order: MLX does not check.
    ``plain`` is ``forward`` in ordinary ops, for when jvp and vmap cannot see through it.
    """
    structure = structure_of(inputs)  # MLX's rules miscount leaves that are not arrays

    def vjp(arrays: Arrays, d_output: Any, _: Any) -> Arrays:
        with in_backward_pass():
            return arrays_in(backward(*with_arrays(structure, arrays), d_output))

    def run_plain(*arrays: mx.array) -> Arrays:
        return arrays_in((plain or forward)(*with_arrays(structure, arrays)))

    function = mx.custom_function(lambda arrays: forward(*with_arrays(structure, arrays)))
    function.vjp(in_this_context(vjp))
    function.jvp(in_this_context(partial(_jvp, run_plain)))
    function.vmap(in_this_context(partial(_vmap, run_plain)))
    return function(arrays_in(inputs))


def with_vjp_apart(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Any:
    """``with_vjp``, but reading one of several outputs does not compute the others.

    MLX computes all the outputs of a custom function together. So ours returns blanks, which only
    carry the gradients, and each is then given its value.
    """
    values = forward(*inputs)
    blanks = map_arrays(lambda y, _: mx.broadcast_to(mx.array(0, y.dtype), y.shape), values)
    carriers = arrays_in(with_vjp(lambda *_: blanks, backward, *inputs, plain=forward))
    return with_arrays(values, map(_with_value, carriers, map(mx.stop_gradient, arrays_in(values))))


_with_value: Any = mx.custom_function(lambda carrier, value: value)
_with_value.vjp(lambda _, d_value, __: (d_value, d_value))
_with_value.jvp(lambda _, tangents: tangents[0])
_with_value.vmap(lambda inputs, axes: (inputs[0], axes[0]))  # vmap has run forward for the carrier


def in_this_context(rule: Callable[..., Any]) -> Callable[..., Any]:
    """MLX calls a rule later, outside ``with mx.stream(...)`` and the other blocks open now."""
    stream, context = mx.default_stream(mx.default_device()), copy_context()

    def run(*args: Any) -> Any:
        with mx.stream(stream):
            return context.copy().run(rule, *args)

    return run


def vjp_of_floats(
    fn: Callable[[Arrays], Any], arrays: Arrays, d_outputs: Arrays
) -> tuple[Arrays, Arrays]:
    """``mx.vjp`` of ``fn(arrays)``, with zeros for integer arrays, where MLX would raise.

    Pass all that ``fn`` reads: MLX walks the whole history of any other array, by recursion.
    """

    def guarded(*values: mx.array) -> Arrays:
        outputs = fn([value if is_floating(value) else mx.stop_gradient(value) for value in values])
        # New views: MLX mismatches the cotangents of outputs that repeat or end in stop_gradient.
        return [output[None] for output in outputs]

    outputs, grads = mx.vjp(guarded, arrays, [d_output[None] for d_output in d_outputs])
    return [output.squeeze(0) for output in outputs], grads


def _jvp(fn: Callable[..., Arrays], arrays: Arrays, tangents: list[mx.array | None]) -> Arrays:
    # MLX's own rule gives every input a tangent, which quantized weights and random keys refuse.
    moving = {
        position: tangent
        for position, tangent in enumerate(tangents)
        if tangent is not None and is_floating(arrays[position])
    }
    if not moving:
        return [mx.zeros_like(output) for output in fn(*arrays)]

    def of_moving(*values: mx.array) -> Arrays:
        moved = dict(zip(moving, values, strict=True))
        return fn(*(moved.get(position, array) for position, array in enumerate(arrays)))

    return mx.jvp(of_moving, [arrays[position] for position in moving], list(moving.values()))[1]


def _vmap(fn: Callable[..., Arrays], arrays: Arrays, axes: list[int | None]) -> tuple[Any, Any]:
    outputs = mx.vmap(fn, tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)
