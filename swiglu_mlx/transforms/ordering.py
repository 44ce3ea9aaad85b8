"""Control when MLX computes an array, and so how long its operands stay in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from .autodiff import Arrays, on_this_stream
from .trees import map_arrays


def barrier(arrays: Arrays) -> Arrays:
    """The same arrays, none available before all are.

    ``mx.compile`` cannot see through it either, so it does not merge work that is repeated on
    the results with the original. (``mx.depends`` does both, but has no vmap or jvp.)
    """
    return _barrier(arrays)


def delayed_until(tree: Any, *earlier: mx.array) -> Any:
    """A copy of ``tree`` whose arrays are not available before ``earlier`` are.

    Each gets its own barrier, as a shared one would make a frozen array look differentiated.
    """
    if not earlier:
        return tree
    signals = [mx.stop_gradient(array) for array in earlier]
    if len(signals) > 1:
        signals = barrier(signals)[:1]
    return map_arrays(lambda array, _: barrier([array, *signals])[0], tree)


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
    offers = _identity_with_vjp(on_this_stream(choose))(x_for_each_offer)
    noticed: list[Arrays] = [
        _identity_with_vjp(partial(notice, number))(group) if group else []
        for number, group in enumerate(groups)
    ]
    [x, *_], *noticed = _identity_with_vjp(on_this_stream(offer))([offers, *noticed])
    return x, noticed


def _identity_with_vjp(backward: Callable[[Any], Any]) -> Any:
    function = mx.custom_function(lambda arrays: arrays)
    function.vjp(lambda _, d_arrays, __: backward(d_arrays))
    return function


def _vmap_barrier(arrays: Arrays, axes: list[int | None]) -> tuple[Arrays, list[int]]:
    # Every result is batched: MLX's matmul goes wrong on two that are marked as unbatched.
    return barrier(mx.vmap(lambda *same: list(same), tuple(axes))(*arrays)), [0] * len(arrays)


_barrier = _identity_with_vjp(lambda d_arrays: d_arrays)
_barrier.vmap(_vmap_barrier)
