"""Control when MLX computes an array, and so how long its operands stay in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from .autodiff import Arrays, in_this_context
from .switches import differentiating, in_backward_pass
from .trees import arrays_in, with_arrays


def barrier(arrays: Arrays, *earlier: mx.array) -> Arrays:
    """The same arrays, none available before all are, nor before ``earlier`` are.

    ``mx.compile`` cannot see through it either, so it does not merge work that is repeated on
    the results with the original. ``mx.depends`` is far cheaper, but has no vmap or jvp.
    """
    signals = list(map(mx.stop_gradient, earlier))
    if differentiating.is_on() and in_backward_pass.is_on():  # a model's own code may use vmap
        return mx.depends(arrays, signals)
    return _barrier(arrays, signals)


def delayed_until(tree: Any, *earlier: mx.array) -> Any:
    """A copy of ``tree`` whose arrays are not available before ``earlier`` are.

    Each gets its own barrier, as a shared one would make a frozen array look differentiated.
    """
    if not earlier:
        return tree
    signal = barrier([earlier[0]], *earlier[1:])[0] if len(earlier) > 1 else earlier[0]
    return with_arrays(tree, [barrier([array], signal)[0] for array in arrays_in(tree)])


def weight_gradients_first(x: mx.array, weights: Arrays) -> tuple[mx.array, Arrays]:
    """``other_gradients_first`` for trainable weights, which is simple if all are wanted."""
    if differentiating.is_on():
        x, *weights = _first_gradient_last([x, *weights])
    else:
        x, [weights] = other_gradients_first(x, weights)
    return x, weights


def other_gradients_first(x: mx.array, *groups: Arrays) -> tuple[mx.array, list[Arrays]]:
    """The same arrays, but the gradient of ``x`` waits for those of each group of arrays.

    Weight gradients are outputs of the graph, so MLX would compute them last, and hold their
    operands until then. But waiting for a gradient that nobody asked for would cost matmuls, and a
    vjp is not told which are wanted. So the arrays pass through three identity functions, whose
    vjps run in the order given here.
    """
    wanted: set[int] = set()

    def offer(grads: list[Arrays]) -> list[Arrays]:
        """1. Pass d_x on as it is, and once more for each group, delayed until that group."""
        [d_x, *_], *d_groups = grads
        return [[d_x, *(delayed_until(d_x, *d_group) for d_group in d_groups)], *d_groups]

    def notice(group: int, d_group: Arrays) -> Arrays:
        """2. MLX runs this only for a group that is being differentiated."""
        wanted.add(group)
        return d_group

    def choose(offers: Arrays) -> Arrays:
        """3. Make d_x wait for just those groups."""
        at_once, *waiting = offers
        d_x = delayed_until(at_once, *(waiting[group] for group in sorted(wanted)))
        return [d_x, *waiting]

    x_for_each_offer = [x] + [mx.stop_gradient(x)] * len(groups)  # only the first has a gradient
    offers = _identity_with_vjp(in_this_context(choose))(x_for_each_offer)
    noticed: list[Arrays] = [
        _identity_with_vjp(partial(notice, number))(group) if group else []
        for number, group in enumerate(groups)
    ]
    [x, *_], *noticed = _identity_with_vjp(in_this_context(offer))([offers, *noticed])
    return x, noticed


def _identity_with_vjp(backward: Callable[[Any], Any]) -> Any:
    function = mx.custom_function(lambda arrays: arrays)
    function.vjp(lambda _, d_arrays, __: backward(d_arrays))
    return function


def _vmap_barrier(inputs: tuple[Arrays, Arrays], axes: Any) -> tuple[Arrays, list[int]]:
    # Every result is batched: MLX's matmul goes wrong on two that are marked as unbatched.
    arrays, signals = mx.vmap(lambda *same: same, axes)(*inputs)
    return barrier(arrays, *signals), [0] * len(arrays)


_barrier: Any = mx.custom_function(lambda arrays, signals: arrays)
_barrier.vjp(lambda inputs, d_arrays, _: (d_arrays, inputs[1]))  # the signals' are never read
_barrier.vmap(_vmap_barrier)
_first_gradient_last = _identity_with_vjp(lambda d: [mx.depends(d[0], d[1:]), *d[1:]])
