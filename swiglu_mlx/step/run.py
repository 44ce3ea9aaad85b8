"""Run a plan: each start, then the groups that follow it, then the start's backward pass."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..core.recompute import add_wide
from ..transforms.autodiff import Arrays
from ..transforms.blanks import fill
from ..transforms.trees import arrays_in
from .caches import State
from .group import Frozen, Tokens
from .plan import Group, all_groups
from .rows import Row

MAX_HALF_PRECISION_TERMS = 32  # a longer sum would lose too much

Recall = Callable[[Group, State | None], Frozen | None]


def total_value_and_grad(
    model: nn.Module,
    rows: Sequence[Row],
    groups: Sequence[Group],
    value_and_grad: Callable[..., Any],
    recall: Recall,
    has_large_gradients: bool,
) -> tuple[mx.array, Any]:
    """The mean loss of ``rows``, and its gradients."""
    count = len(list(all_groups(groups)))
    add = mx.add if has_large_gradients and count <= MAX_HALF_PRECISION_TERMS else add_wide
    # Each token's weight is its share of the whole batch, so the groups' results just add up.
    share = 1 / sum(row.counted(0) for row in rows)
    loss, grads = mx.array(0.0), None

    def run(group: Group, past: State | None, past_trains: list[bool]) -> Arrays:
        nonlocal loss, grads
        tokens, _ = tokens_of(group, rows, share)
        value, own_grads, d_past, state, blanks = value_and_grad(
            group.shape, tokens, past, past_trains, recall(group, past)
        )
        if group.followers:
            trains = [blank is not None for blank in blanks]
            fill(list(compress(blanks, trains)), run_all(group.followers, state, trains))
        loss = loss + value
        grads = own_grads if grads is None else tree_map(add, grads, own_grads)
        return d_past

    def run_all(groups: Sequence[Group], past: State | None, past_trains: list[bool]) -> Arrays:
        d_past: Arrays = []
        for group in groups:
            d_past = _added(d_past, run(group, past, past_trains))
            # Left lazy, the groups would all be in memory at once.
            mx.async_eval(loss, model.state, mx.random.state)
            if not has_large_gradients:
                mx.async_eval(grads, d_past)
            elif count > 1:  # one group's stay lazy, so that an update can use each up in turn
                for total in [*reversed(arrays_in(grads)), d_past]:  # as the backward pass goes
                    mx.async_eval(total)
        return d_past

    run_all(groups, None, [])
    return loss, tree_map(
        lambda total, p: total.astype(p.dtype), grads, model.trainable_parameters()
    )


def all_losses(
    model: nn.Module,
    rows: Sequence[Row],
    groups: Sequence[Group],
    losses: Callable[..., Any],
    recall: Recall,
) -> mx.array:
    """The cross-entropy of each token of ``rows``, which are equally long. 0 where none counts."""
    found = [mx.zeros(1)]
    places = [[0] * len(row.ids) for row in rows]  # of each token's loss, in all that is found

    def run(group: Group, past: State | None) -> None:
        shape, first = group.shape, sum(part.size for part in found)
        tokens, positions = tokens_of(group, rows, None)
        values, state = losses(shape, tokens, past, recall(group, past))
        found.append(values.flatten())
        mx.async_eval(found[-1], model.state, mx.random.state)
        for place, position in enumerate(positions, start=first):
            line, column = divmod(position, shape.width)
            for row in group.rows if shape.is_start else [group.rows[line]]:
                if rows[row].counts(shape.offset + column):
                    places[row][shape.offset + column + 1] = place
        for follower in group.followers:
            run(follower, state)

    for group in groups:
        run(group, None)
    return mx.concatenate(found)[mx.array(places)]


def tokens_of(group: Group, rows: Sequence[Row], share: float | None) -> tuple[Tokens, list[int]]:
    """The arrays for ``group``, built on the host, and which of its positions are scored.

    The weights are multiplied by ``share``. Without one, they only say which positions count.
    """
    shape = group.shape
    weights = [_window(rows[i].weights, shape.offset, shape.width) for i in group.rows]
    if share is None:
        weights = [list(map(bool, line)) for line in weights]
    if shape.is_start:
        weights = [list(map(sum, zip(*weights, strict=True)))]
    lines = [_window(rows[i].ids, shape.offset, shape.width + 1) for i in group.rows[: shape.rows]]
    flat = [weight for line in weights for weight in line]
    targets = [target for line in lines for target in line[1:]]

    positions = list(range(shape.positions))
    if shape.scored < shape.positions:
        positions = sorted(positions, key=lambda position: not flat[position])[: shape.scored]
    chosen = [flat[position] for position in positions]
    tokens = (
        mx.array([line[:-1] for line in lines]),
        mx.array([targets[position] for position in positions], mx.int32),
        mx.array([bool(w) if share is None else w * share for w in chosen]),
        mx.array(positions, mx.int32) if shape.scored < shape.positions else None,
    )
    return tokens, positions


def _window(values: Sequence[Any], offset: int, size: int) -> list[Any]:
    inside = list(values[offset : offset + size])
    return inside + [0] * (size - len(inside))


def _added(totals: Arrays, terms: Arrays) -> Arrays:
    return list(map(add_wide, totals, terms)) if totals else terms
