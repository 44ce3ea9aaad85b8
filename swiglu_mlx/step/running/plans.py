"""Run a plan: each start, then the groups that follow it, then the start's backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ...core.recompute import add_wide
from ...transforms.autodiff import Arrays
from ...transforms.blanks import fill
from ...transforms.trees import arrays_in
from ..planning.planner import Group, all_groups
from ..planning.rows import Row
from .caches import State
from .group import Frozen, Tokens

MAX_HALF_PRECISION_TERMS = 32  # a longer sum would lose too much

Recall = Callable[[Group, State | None], Frozen]


@dataclass
class Run:
    """One call of the step."""

    model: nn.Module
    rows: Sequence[Row]
    groups: Sequence[Group]
    recall: Recall | None  # gives the frozen blocks' results for a group, if they are remembered

    def value_and_grad(
        self, run_group: Callable[..., Any], are_large: bool
    ) -> tuple[mx.array, Any]:
        """The mean loss and its gradients, which ``are_large`` in full tuning."""
        sums = _Sums(len(list(all_groups(self.groups))), are_large)
        self._add_up(self.groups, None, [], run_group, sums)
        weights = self.model.trainable_parameters()
        return sums.loss, tree_map(lambda grad, w: grad.astype(w.dtype), sums.grads, weights)

    def losses(self, run_group: Callable[..., Any]) -> mx.array:
        """The cross-entropy of each token of the rows, which are equally long, or 0."""
        found = [mx.zeros(1)]
        places = [[0] * len(row.ids) for row in self.rows]  # of each token, in all that is found
        waiting: list[tuple[Group, State | None]] = [(group, None) for group in self.groups]
        while waiting:
            group, past = waiting.pop(0)
            shape, (tokens, positions) = group.shape, tokens_of(group, self.rows, None)
            values, state = run_group(shape, tokens, past, self._frozen(group, past))
            mx.async_eval(values, self.model.state, mx.random.state)
            for place, position in enumerate(positions, start=sum(part.size for part in found)):
                line, column = divmod(position, shape.width)
                for row in group.rows if shape.is_start else [group.rows[line]]:
                    if self.rows[row].counts(shape.offset + column):
                        places[row][shape.offset + column + 1] = place
            found.append(values.flatten())
            waiting[:0] = [(follower, state) for follower in group.followers]
        return mx.concatenate(found)[mx.array(places)]

    def _add_up(
        self,
        groups: Sequence[Group],
        past: State | None,
        past_needs_gradient: list[bool],
        run_group: Callable[..., Any],
        sums: "_Sums",
    ) -> Arrays:
        """Add to ``sums`` the results of ``groups``. Return the gradient of the ``past`` that they
        follow, for each of its arrays that ``past_needs_gradient`` marks."""
        # Each token's weight is its share of the whole batch, so the groups' results just add up.
        share = 1 / sum(row.counted(0) for row in self.rows)
        d_past: Arrays = []
        for group in groups:
            tokens, _ = tokens_of(group, self.rows, share)
            frozen = self._frozen(group, past)
            loss, grads, d_own, state, blanks = run_group(
                group.shape, tokens, past, past_needs_gradient, frozen
            )
            if group.followers:  # a start's backward pass waits for their gradient of its state
                trains = [blank is not None for blank in blanks]
                d_state = self._add_up(group.followers, state, trains, run_group, sums)
                fill(list(compress(blanks, trains)), d_state)
                del d_state
            sums.add(loss, grads)
            d_past = list(map(add_wide, d_past, d_own)) if d_past else d_own
            del frozen, grads, d_own, state, blanks  # so that MLX can free each once it is used
            sums.compute()
            mx.async_eval(d_past, self.model.state, mx.random.state)
        return d_past

    def _frozen(self, group: Group, past: State | None) -> Frozen | None:
        return self.recall(group, past) if self.recall else None


class _Sums:
    def __init__(self, terms: int, are_large: bool) -> None:
        self._terms, self._are_large = terms, are_large
        self.loss = mx.array(0.0)
        self.grads: Any = None

    def add(self, loss: mx.array, grads: Any) -> None:
        in_own_dtype = self._are_large and self._terms <= MAX_HALF_PRECISION_TERMS
        add = mx.add if in_own_dtype else add_wide
        self.loss = self.loss + loss
        self.grads = grads if self.grads is None else tree_map(add, self.grads, grads)

    def compute(self) -> None:
        """Left lazy, the groups would all be in memory at once."""
        mx.async_eval(self.loss)
        if not self._are_large:
            mx.async_eval(self.grads)
        elif self._terms > 1:  # one group's stay lazy, so that an update can use each up in turn
            for total in reversed(arrays_in(self.grads)):  # as the backward pass goes
                mx.async_eval(total)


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
