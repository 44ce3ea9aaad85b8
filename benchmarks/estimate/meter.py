"""Add up what a run's calls of ``mx.eval`` would cost on Metal."""

import hashlib
import math
from collections import Counter
from typing import Any

import mlx.core as mx

from swiglu_mlx.transforms.trees import arrays_in

from . import graph
from .costs import Cost, Work
from .replay import replay

ROOM_STEP = 2**26  # the room under the memory limit is rounded up to this, so that replays recur

_real_eval = mx.eval
_costs: dict[tuple[bytes, float], Cost] = {}  # by a tape's digest and the room that it had


class Meter:
    """Most of its methods stand in for MLX's functions of the same names."""

    def __init__(self) -> None:
        graph.forget_kept()  # arrays of an earlier meter may still be held
        self._limit = 2**60
        self.restart()

    def restart(self) -> None:
        """Forget the work so far."""
        self._runs = Counter[tuple[bytes, float]]()
        self._peak, self._at_peak = self.get_active_memory(), Counter()
        self.reset_peak_memory()

    def reset_peak_memory(self) -> None:
        self._latest_peak = 0

    def get_peak_memory(self) -> int:
        return self._latest_peak

    def get_active_memory(self) -> int:
        return graph.kept_bytes()

    def set_memory_limit(self, limit: int) -> int:
        before, self._limit = self._limit, limit
        return before

    def eval(self, *trees: Any) -> None:
        # Token ids and masks are really computed, as a step goes on to read them.
        _real_eval([array for array in arrays_in(trees) if array.dtype in (mx.int32, mx.bool_)])
        before, text = self.get_active_memory(), graph.pretend_eval(*trees)
        key = _replayed(text, math.inf)
        if before + _costs[key].peak > self._limit:
            key = _replayed(text, ROOM_STEP * math.ceil((self._limit - before) / ROOM_STEP))
        cost = _costs[key]
        self._runs[key] += 1
        for kept in cost.kept:
            graph.keep(*kept)
        self._latest_peak = max(self._latest_peak, before + cost.peak)
        if before + cost.peak > self._peak:
            self._peak, self._at_peak = before + cost.peak, cost.at_peak

    async_eval = eval

    def cost(self) -> Cost:
        """The work since the restart. The peak includes all that was in use by then."""
        total = Cost(self._peak, at_peak=self._at_peak)
        for key, times in self._runs.items():
            for label, work in _costs[key].by_op.items():
                total.by_op[label] += Work(
                    times * work.launches, times * work.moved, times * work.flops
                )
        return total


def _replayed(text: bytes, room: float) -> tuple[bytes, float]:
    """The key of this tape's cost. Each is replayed only once."""
    key = hashlib.sha1(text).digest(), room
    if key not in _costs:
        _costs[key] = replay(graph.read_tape(text), room=room)
    return key
