"""A batch's rows, as the plain numbers that planning reads."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any


class Row:
    """``weights[t]`` is for predicting ``ids[t + 1]``, and is 0 where that does not count."""

    def __init__(self, ids: Sequence[int], weights: Sequence[float], trim: bool = True) -> None:
        self.ids, self.weights = tuple(ids), weights
        self._counted_before = [0, *accumulate(map(bool, weights))]
        # How many positions to run: trimmed, those up to its last counted target.
        self.width = self._counted_before.index(self.counted(0)) if trim else len(weights)

    @cached_property
    def needed_ids(self) -> tuple[int, ...]:
        """The ids up to its last counted target."""
        return self.ids[: self.width + 1]

    def starts_with(self, ids: tuple[int, ...]) -> bool:
        return self.ids[: len(ids)] == ids

    def counts(self, position: int) -> bool:
        return position < self.width and bool(self.weights[position])

    def counted(self, offset: int) -> int:
        """How many targets count from position ``offset`` on."""
        return self._counted_before[-1] - self._counted_before[offset]


def common_length(sequences: Sequence[tuple[int, ...]]) -> int:
    """How many ids they all start with."""
    first, last = min(sequences), max(sequences)  # all the others sort between these
    differences = (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return next(differences, len(first))


def read_rows(batch: Any, bounds: Any, weights: Any) -> list[Row]:
    """From the arguments of ``lm_loss`` as lists. ``bounds`` may be one pair for all the rows."""
    pairs = bounds if isinstance(bounds[0], list) else [bounds]
    rows = []
    for index, ids in enumerate(batch):
        first, last = pairs[index % len(pairs)]
        given = weights[index] if weights else [1] * len(ids)
        rows.append(Row(ids, [w if first <= t <= last else 0 for t, w in enumerate(given) if t]))
    return rows
