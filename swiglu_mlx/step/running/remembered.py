"""Keep the frozen blocks' output for each row, so that they see a row only once."""

from collections.abc import Sequence
from itertools import compress
from operator import not_
from typing import NamedTuple

import mlx.core as mx

from ...proof.graph import are_the_same
from ...transforms.trees import arrays_in, map_arrays, snapshot, trainable_flags
from ..planning.planner import Group
from ..planning.rows import Row
from ..planning.shapes import MIN_WIDTH, Shape
from .caches import State
from .group import Frozen, GroupPass

Key = tuple[bool, tuple[int, ...]]  # the model's mode, and the ids that led to an output


class Entry(NamedTuple):
    offset: int
    hidden: mx.array  # from position ``offset`` on
    state: State  # what the frozen blocks' caches hold, for a start that recurs
    nbytes: int


class Remembered:
    """Rows return in cycles, so when it is full it keeps what it has."""

    def __init__(self) -> None:
        self.nbytes = self.positions_recalled = 0
        self._capacity = 0.0
        self._entries: dict[Key, Entry] = {}
        self._sources: dict[bool, tuple[GroupPass, list[mx.array]]] = {}  # by mode

    def forget_if_stale(self, group_pass: GroupPass) -> None:
        """A model that has changed in any other way than its trained weights gets a new pass."""
        model, mode = group_pass.model, group_pass.model.training
        frozen = list(compress(arrays_in(model), map(not_, trainable_flags(model))))
        source, arrays = self._sources.get(mode, (None, []))
        if source is not group_pass or not are_the_same(arrays, frozen):
            self._sources[mode] = group_pass, snapshot(frozen)
            for key in [key for key in self._entries if key[0] == mode]:
                self._drop(key)

    def resize(self, capacity: float) -> None:
        self._capacity = capacity
        while self._entries and self.nbytes > capacity:
            self._drop(next(reversed(self._entries)))

    def recall(
        self,
        group_pass: GroupPass,
        rows: Sequence[Row],
        recurring: tuple[int, ...],
        group: Group,
        past: State | None,
    ) -> Frozen:
        """The frozen blocks' results for ``group``. They run only for the rows that are new."""
        shape, mode = group.shape, group_pass.model.training
        members = [rows[i] for i in group.rows[: shape.rows]]
        keys = [(mode, row.ids[: shape.end if shape.is_start else row.width]) for row in members]
        known = {key: self._entries[key] for key in keys if key in self._entries}
        known = {key: entry for key, entry in known.items() if entry.offset <= shape.offset}
        self.positions_recalled += shape.width * sum(key in known for key in keys)

        if shape.is_start:
            [key] = keys
            if key in known and known[key].state:
                return _padded(known[key], shape)[None], known[key].state
            # This is lazy. If the start's output is known, it runs only for a follower that is new.
            hidden, state = group_pass.run_frozen_blocks(shape, _ids(keys, shape), past)
            recurs = key[1] == recurring and not shape.offset
            if key not in known or recurs:
                known[key] = self._keep(key, shape.offset, hidden[0], state if recurs else [])
            return _padded(known[key], shape)[None], state

        if new := [key for key in dict.fromkeys(keys) if key not in known]:
            hidden, _ = group_pass.run_frozen_blocks(shape, _ids(new, shape), past)
            for key, line in zip(new, hidden, strict=True):
                known[key] = self._keep(key, shape.offset, line[: len(key[1]) - shape.offset], [])
        return mx.stack([_padded(known[key], shape) for key in keys]), []

    def _keep(self, key: Key, offset: int, hidden: mx.array, state: State) -> Entry:
        # A slice would keep all of its source alive.
        hidden, state = map_arrays(lambda array, _: mx.contiguous(array), (hidden, state))
        size = sum(array.nbytes for array in arrays_in((hidden, state)))
        entry = Entry(offset, hidden, state, size)
        if key in self._entries:
            self._drop(key)
        if self.nbytes + size <= self._capacity:
            mx.async_eval(hidden, state)
            self._entries[key] = entry
            self.nbytes += size
        return entry

    def _drop(self, key: Key) -> None:
        self.nbytes -= self._entries.pop(key).nbytes


def _ids(keys: list[Key], shape: Shape) -> mx.array:
    lines = [list(ids[shape.offset :]) for _, ids in keys]
    width = min(shape.width, max(MIN_WIDTH, *map(len, lines)))
    return mx.array([line + [0] * (width - len(line)) for line in lines])


def _padded(entry: Entry, shape: Shape) -> mx.array:
    """The positions that ``shape`` covers. The last one is repeated, as zeros could give NaN."""
    first, last = shape.offset - entry.offset, len(entry.hidden) - 1
    return entry.hidden[mx.array([min(first + i, last) for i in range(shape.width)])]
