"""Add up what a run's calls of ``mx.eval`` would cost on Metal."""

import hashlib
from collections import Counter
from typing import Any

import mlx.core as mx

from swiglu_mlx.transforms.trees import arrays_in

from . import graph
from .costs import Cost, Work
from .replay import replay

_real_eval = mx.eval
_costs: dict[bytes, Cost] = {}  # by the digest of a tape, so that each is replayed only once


class Meter:
    def __init__(self) -> None:
        self._others = graph.charged_bytes()  # what earlier meters' arrays still hold
        self.restart()

    def restart(self) -> None:
        """Forget the work so far."""
        self._runs = Counter[bytes]()
        self._peak, self._at_peak = self.active(), Counter()
        self.reset_latest_peak()

    def reset_latest_peak(self) -> None:
        self.latest_peak = 0

    def active(self) -> int:
        return graph.charged_bytes() - self._others

    def evaluate(self, *trees: Any) -> None:
        # Masks are really computed, as a step may go on to read them.
        _real_eval([array for array in arrays_in(trees) if array.dtype == mx.bool_])
        before = self.active()
        text = graph.pretend_eval(*trees)
        digest = hashlib.sha1(text).digest()
        if digest not in _costs:
            _costs[digest] = replay(graph.read_tape(text))
        cost = _costs[digest]
        self._runs[digest] += 1
        for id, size in cost.kept.items():
            graph.charge(id, size)
        self.latest_peak = max(self.latest_peak, before + cost.peak)
        if before + cost.peak > self._peak:
            self._peak, self._at_peak = before + cost.peak, cost.at_peak

    def cost(self) -> Cost:
        """The work since the restart. The peak includes all that was in use by then."""
        total = Cost(self._peak, at_peak=self._at_peak)
        for digest, times in self._runs.items():
            for label, work in _costs[digest].by_op.items():
                total.by_op[label] += Work(
                    times * work.launches, times * work.moved, times * work.flops
                )
        return total
