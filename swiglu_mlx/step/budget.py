"""Keep a call within the memory limit: what room it has, and what is left for remembering."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx

from .memory import Memory
from .plan import Group, all_groups
from .probes import queueing_up_to, settled_bytes
from .remembered import Remembered
from .shapes import Shape, grid_step, round_up

REMEMBERED_SHARE = 1 / 4  # of the limit, at most
GIB = 2**30


class Budget:
    def __init__(self, limit: int | None, remembered: Remembered) -> None:
        self.limit, self._remembered = limit, remembered
        self.most_remembered = REMEMBERED_SHARE * (limit or 0)
        self._in_use = 0  # by the weights and all else that is not ours to free

    def measure_room(self) -> float:
        """The bytes that a call may use, if it gives up all that is remembered."""
        if self.limit is None:
            return math.inf
        self._in_use = settled_bytes() - self._remembered.nbytes
        return self.limit - self._in_use

    def make_room(self, needed: float) -> None:
        left = (self.limit or 0) - self._in_use - needed
        self._remembered.resize(min(self.most_remembered, left))

    @contextmanager
    def running(self, groups: Sequence[Group], memory: Memory, reserved: float) -> Iterator[None]:
        """Inside, these groups stay within the limit. If they do not, later ones get more room."""
        if self.limit is None or not groups:
            yield
            return
        needed = reserved + _peak(groups, memory)
        self.make_room(needed)
        # MLX passes its own limit by at most one op's arrays.
        working = max(memory.peak(g.shape) - memory.held(g.shape) for g in all_groups(groups))
        earlier_peak = mx.get_peak_memory()
        with queueing_up_to(self.limit - working):
            yield
            mx.synchronize()
        if (peak := mx.get_peak_memory()) > max(earlier_peak, self.limit):
            memory.margin *= 1 + 1.25 * (peak - self.limit) / needed
            memory.margin *= max(1, (self.limit - self._in_use - self._remembered.nbytes) / needed)

    def too_long(self, width: int, memory: Memory, room: float) -> ValueError:
        limit, in_use = (self.limit or 0) / GIB, self._in_use / GIB
        longest = longest_row(memory, room, width - 1)
        remedy = f"Rows of up to {longest} tokens would fit" if longest else "No row would fit"
        return ValueError(
            f"A batch with a row of {width + 1} tokens does not fit in the memory limit of "
            f"{limit:.3g} GiB, of which {in_use:.3g} GiB is in use already. {remedy}."
        )


def one_row(width: int) -> Shape:
    """The group for one row of ``width`` positions, all of which count."""
    padded = round_up(width, grid_step(width))
    return Shape(1, 0, padded, padded)


def longest_row(memory: Memory, room: float, most: int, at_full_speed: bool = False) -> int:
    """The most tokens, up to ``most`` + 1, that one row may have in ``room``. 0 if none fits."""

    def is_too_long(width: int) -> bool:
        shape = memory.fit(one_row(width), room)
        return shape is None or (at_full_speed and shape.checkpointed > 0)

    width = bisect_left(range(1, most + 1), True, key=is_too_long) if room > 0 else 0
    return width + 1 if width else 0


def _peak(groups: Sequence[Group], memory: Memory) -> float:
    """A start holds its arrays while its followers run."""
    peaks = (
        max(memory.peak(g.shape), memory.held(g.shape) + _peak(g.followers, memory)) for g in groups
    )
    return max(peaks, default=0)
