"""Helpers for MLX's custom gradients and evaluation order. docs/design.md has the reasons."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from .trees import arrays_in, map_arrays, with_arrays

EMPTY_OPS = 30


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
    function = mx.custom_function(_on_this_stream(lambda args: forward(*args)))
    function.vjp(_on_this_stream(lambda args, d_output, _: backward(*args, d_output)))
    function.jvp(_on_this_stream(lambda args, tangents: _jvp(plain or forward, args, tangents)))
    if plain is not None:
        function.vmap(_on_this_stream(lambda args, axes: _vmap(plain, args, axes)))
    return function(inputs)


def _on_this_stream(rule: Callable[..., Any]) -> Callable[..., Any]:
    """MLX calls a rule later, outside any ``with mx.stream(...)`` that is in force now."""
    stream = mx.default_stream(mx.default_device())

    def run(*args: Any) -> Any:
        with mx.stream(stream):
            return rule(*args)

    return run


def _jvp(fn: Callable[..., Any], inputs: Any, tangents: Any) -> list[mx.array]:
    # MLX's own rule gives every input a tangent, which quantized weights and random keys refuse.
    moving = dict(tree_flatten(tangents))
    paths, arrays = zip(
        *(leaf for leaf in tree_flatten(inputs) if isinstance(leaf[1], mx.array)), strict=True
    )
    chosen = [i for i, a in enumerate(arrays) if moving[paths[i]] is not None and is_floating(a)]
    if not chosen:
        return [mx.zeros_like(output) for output in arrays_in(fn(*inputs))]
    partial = _of_chosen(lambda full: fn(*with_arrays(inputs, full)), arrays, chosen)
    return mx.jvp(partial, [arrays[i] for i in chosen], [moving[paths[i]] for i in chosen])[1]


def _vmap(fn: Callable[..., Any], inputs: Any, axes: Any) -> tuple[Any, Any]:
    outputs = mx.vmap(fn, in_axes=axes)(*inputs)
    return outputs, map_arrays(lambda *_: 0, outputs)


def _of_chosen(
    fn: Callable[[list[mx.array]], Any], arrays: Sequence[mx.array], chosen: list[int]
) -> Callable[..., Any]:
    """``fn`` as a function of only the arrays at the positions ``chosen``."""

    def partial(*values: mx.array) -> Any:
        replaced = dict(zip(chosen, values, strict=True))
        return fn([replaced.get(i, array) for i, array in enumerate(arrays)])

    return partial


def vjp_of_floats(
    fn: Callable[[list[mx.array]], Any], arrays: list[mx.array], d_outputs: list[mx.array]
) -> tuple[list[mx.array], list[mx.array]]:
    """``mx.vjp`` of ``fn(arrays)``, with zeros for integer arrays, where MLX would raise."""
    chosen = [i for i, array in enumerate(arrays) if is_floating(array)]
    outputs, grads = mx.vjp(_of_chosen(fn, arrays, chosen), [arrays[i] for i in chosen], d_outputs)
    found = dict(zip(chosen, grads, strict=True))
    return outputs, [found[i] if i in found else mx.zeros_like(a) for i, a in enumerate(arrays)]


def barrier(arrays: list[mx.array]) -> list[mx.array]:
    """The same arrays, none available before all are.

    ``mx.compile`` cannot see through it either, so it does not merge work that is repeated on
    the results with the original. (``mx.depends`` does both, but has no vmap or jvp.)
    """
    return _barrier(arrays)


def _vmap_barrier(arrays: list[mx.array], axes: list[int | None]) -> tuple[Any, list[int]]:
    # Every result is batched: MLX's matmul goes wrong on two that are marked as unbatched.
    return barrier(mx.vmap(lambda *same: list(same), tuple(axes))(*arrays)), [0] * len(arrays)


def _identity_with_vjp(backward: Callable[[Any], Any]) -> Any:
    function = mx.custom_function(lambda arrays: arrays)
    function.vjp(lambda _, d_arrays, __: backward(d_arrays))
    return function


_barrier = _identity_with_vjp(lambda d_arrays: d_arrays)
_barrier.vmap(_vmap_barrier)


def delayed_until(array: mx.array, *earlier: mx.array) -> mx.array:
    """``array``, not available before ``earlier`` are."""
    return barrier([array, *map(mx.stop_gradient, earlier)])[0] if earlier else array


def paced(array: mx.array) -> mx.array:
    """``array``, followed by enough empty ops that little else is allocated until it is computed.

    MLX's CPU back end allocates results some 50 ops ahead of computing them. That raises the peak,
    and overflows its 32 MB buffer cache into page faults that can take a third of a step.
    """
    source = mx.stop_gradient(array)
    views = [mx.broadcast_to(source, (n, *array.shape)) for n in range(1, EMPTY_OPS)]
    return barrier([array, *views])[0]


def prompt_gradients(x: mx.array, params: list[mx.array]) -> tuple[mx.array, list[mx.array]]:
    """The same arrays, but the gradient of ``x`` waits for those of ``params``.

    Parameter gradients are outputs of the graph, so MLX would compute them last and hold their
    T x H operands until then. A vjp is not told which gradients are wanted, and waiting for
    unwanted ones would cost matmuls. So ``offer`` yields d_x both ways, ``notice`` runs next if
    the parameters are being differentiated, and ``choose`` runs last.
    """
    wanted = False

    def notice(d_params: list[mx.array]) -> list[mx.array]:
        nonlocal wanted
        wanted = True
        return d_params

    def choose(both: list[mx.array]) -> list[mx.array]:
        at_once, waiting = both
        return [waiting if wanted else at_once, waiting]  # the second input has no gradient

    def offer(grads: list[mx.array]) -> list[mx.array]:
        d_x, _, *d_params = grads
        return [d_x, delayed_until(d_x, *d_params), *d_params]

    both = _identity_with_vjp(choose)([x, mx.stop_gradient(x)])
    params = _identity_with_vjp(notice)(params)
    x, _, *params = _identity_with_vjp(_on_this_stream(offer))(both + params)
    return x, params
