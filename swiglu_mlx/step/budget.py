"""Keep a call within the memory limit: what room it has, and what is left for remembering."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..transforms.trees import trainable_arrays
from .planning.memory import Memory
from .planning.planner import Group, Plan
from .planning.shapes import Shape, grid_step, round_up
from .probes import queueing_up_to, settled_bytes
from .runner import Runner
from .running.remembered import Remembered

REMEMBERED_SHARE = 1 / 4  # of the limit, at most
GIB = 2**30


class Room(NamedTuple):
    """The bytes that a call may use, if it gives up all that is remembered."""

    alone: float = math.inf  # for a call that is one group
    with_sums: float = math.inf  # for each of several groups, whose gradients are added up
    to_remember: float = 0  # the part of either that is better left unused


class Forecast(NamedTuple):
    peak_bytes: int
    checkpointed: int  # how many blocks, of the ``blocks`` that have a backward pass
    blocks: int
    extra_work: float  # what checkpointing them adds, as a fraction


class Budget:
    """A ``limit`` in bytes, which may be infinite."""

    def __init__(self, model: nn.Module, limit: float, remembered: Remembered) -> None:
        self._model, self.limit, self._remembered = model, limit, remembered
        self._in_use = 0  # by the weights, and all else that is not ours to free

    def room(self, runner: Runner, with_gradient: bool, remember: bool = False) -> Room:
        if self.limit == math.inf:
            return Room()
        mx.eval(self._model.state)
        self._in_use = settled_bytes() - self._remembered.nbytes
        free = runner.memory(with_gradient).room_to_learn = self.limit - self._in_use
        trained = trainable_arrays(self._model) if with_gradient else []
        gradients = sum(array.nbytes for array in trained)
        # Sums are in float32, but large gradients are added to the first group's as they come.
        sums = 0 if runner.costs.has_large_gradients else 4 * sum(array.size for array in trained)
        alone = free - gradients
        return Room(alone, alone - sums, remember * REMEMBERED_SHARE * self.limit)

    def make_room(self, needed: float) -> None:
        left = self.limit - self._in_use - needed
        self._remembered.resize(min(REMEMBERED_SHARE * self.limit, left))

    @contextmanager
    def running(self, plan: Plan, memory: Memory, room: Room) -> Iterator[None]:
        """Inside, ``plan`` stays within the limit. If it does not, later ones get more room."""
        if self.limit == math.inf or not plan.groups:
            yield
            return
        free = self.limit - self._in_use
        reserved = free - (room.with_sums if len(plan.shapes) > 1 else room.alone)
        needed = reserved + _peak(plan.groups, memory)
        self.make_room(needed)
        # MLX checks its own limit only between ops, and frees their scratch space late.
        working = max(memory.peak(shape) - memory.held(shape) for shape in plan.shapes)
        earlier_peak = mx.get_peak_memory()
        with queueing_up_to(self.limit - 2 * working):
            yield
            mx.synchronize()
        if (peak := mx.get_peak_memory()) > max(earlier_peak, self.limit):
            memory.margin *= (peak - self._in_use - self._remembered.nbytes) / needed

    def forecast(self, runner: Runner, tokens: int) -> Forecast | None:
        memory, room = runner.memory(True), self.room(runner, True).with_sums
        shape = memory.fit(_one_row(tokens - 1), room) if room > 0 else None
        if shape is None:
            return None
        while memory.learn(shape):  # fitting learns no more than it needs to
            pass
        extra_work = runner.costs.checkpoint * shape.checkpointed / (1 + runner.costs.head)
        peak = self.limit - room + memory.peak(shape)
        return Forecast(int(peak), shape.checkpointed, memory.blocks, extra_work)

    def longest_row(
        self, runner: Runner, most: int, at_full_speed: bool = False, with_gradient: bool = True
    ) -> int:
        """In tokens, up to ``most``. 0 if no row fits."""
        memory, room = runner.memory(with_gradient), self.room(runner, with_gradient).with_sums

        def is_too_long(width: int) -> bool:
            shape = memory.fit(_one_row(width), room)
            return shape is None or (at_full_speed and shape.checkpointed > 0)

        width = bisect_left(range(1, most), True, key=is_too_long) if room > 0 else 0
        return width + 1 if width else 0

    def too_long(self, runner: Runner, tokens: int, with_gradient: bool) -> ValueError:
        longest = self.longest_row(runner, tokens - 1, with_gradient=with_gradient)
        remedy = f"Rows of up to {longest} tokens would fit" if longest else "No row would fit"
        return ValueError(
            f"A batch with a row of {tokens} tokens does not fit in the memory limit of "
            f"{self.limit / GIB:.3g} GiB, of which {self._in_use / GIB:.3g} GiB is in use already. "
            f"{remedy}."
        )


def _one_row(width: int) -> Shape:
    """The group for one row of ``width`` positions, all of which count."""
    padded = round_up(width, grid_step(width))
    return Shape(1, 0, padded, padded)


def _peak(groups: Sequence[Group], memory: Memory) -> float:
    """A start holds its arrays while its followers run."""
    peaks = (
        max(memory.peak(g.shape), memory.held(g.shape) + _peak(g.followers, memory)) for g in groups
    )
    return max(peaks, default=0)
