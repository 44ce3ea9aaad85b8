"""What a model allows: splitting a batch, trimming its rows, sharing a start, and remembering.

Each is tried when first needed, on a copy. Trials run on short rows. They hold for longer rows that
give the model the same graph, and run again on those that do not. Unsure means no.
"""

import math
from functools import cache, cached_property
from typing import Any

import mlx.nn as nn

from ...transforms.blanks import can_fill
from ...transforms.trees import snapshot
from ..running.caches import keeps_every_token, new_caches
from ..running.generators import HostGenerators
from .fingerprint import Fingerprint, fingerprint
from .trials import DEPENDS_ON_LENGTH, Refusals, Trials, count_frozen_blocks, reason_from

TRIAL_WIDTH = 32
SHARING_TRIAL_WIDTH = 48
NARROWEST = 13  # narrower than any group, and odd, so that no constant matches by chance
LOOK_AHEAD = 4  # reading a graph takes time, so one this much wider vouches for later batches
RETRIAL_FACTOR = 8  # the trials run again after 8 updates, after 64, and so on


class Allowed:
    """It holds for as long as the model's outline does."""

    def __init__(self, model: nn.Module, generators: HostGenerators) -> None:
        self._model, self._generators = model, generators
        self._trials: Trials | None = None
        self._updates, self._retrial_at = 0, RETRIAL_FACTOR

        self._on_short_rows: dict[int, Refusals] = {}  # by width
        self._fingerprint = cache(self._take_fingerprint)
        self._same_graph_up_to = NARROWEST
        self._other_graphs_tried: list[Any] = []
        self._allowed_up_to, self._refused_from = 0, (math.inf, Refusals())
        self._on_sharing: dict[int, str | None] = {}  # by width
        self._on_gradient: dict[int, str | None] = {}

    def refusals(self, width: int) -> Refusals:
        """For batches of at most ``width`` positions."""
        short = min(width, TRIAL_WIDTH)
        if short not in self._on_short_rows:
            self._on_short_rows[short] = self._current_trials().cutting(short)
        found = self._on_short_rows[short]
        if found.split:
            return found
        if (narrow := self._fingerprint(NARROWEST)) and narrow.has_capacity:
            return Refusals(split="it limits how many tokens may make the same choice")
        if width <= self._allowed_up_to:
            return found
        refused_from, refusals = self._refused_from
        if width < refused_from:
            if self._has_the_same_graph(width):
                return found
            refusals = self._on_another_graph(width)
            if any(refusals):
                self._refused_from = width, refusals
            else:
                self._allowed_up_to = width
        return refusals._replace(trim=refusals.trim or found.trim)

    def reason_not_to_share(self, width: int, with_gradient: bool) -> str | None:
        """For batches that may be trimmed."""
        short, narrow = min(width, SHARING_TRIAL_WIDTH), self._fingerprint(NARROWEST)
        if narrow and narrow.relates_ids:  # made-up rows would lack the ids that it looks for
            return "it builds a mask or positions from the token ids"
        # A window may apply only with a cache, or only without. That shows only in long rows.
        tried = short if self._has_plain_caches and width <= self._same_graph_up_to else width
        if tried > max(self._on_sharing, default=0) and not any(self._on_sharing.values()):
            self._on_sharing[tried] = reason_from(self._current_trials().start_shared, tried)
        if (reason := self._on_sharing[max(self._on_sharing)]) or not with_gradient:
            return reason
        if short not in self._on_gradient:
            trial = self._current_trials().start_differentiated
            self._on_gradient[short] = reason_from(trial, short)
        return self._on_gradient[short] if can_fill() else "this release of MLX does not allow it"

    @cached_property
    def frozen_blocks(self) -> int:
        """How many blocks, from the first, give a row the same output at every call."""
        try:
            with self._generators.untouched():
                return count_frozen_blocks(snapshot(self._model), TRIAL_WIDTH)
        except Exception:  # the model's own code ran
            return 0

    def end_call(self, had_gradient: bool) -> None:
        self._trials = None  # its copy of the model would keep old weights alive
        self._updates += had_gradient
        if self._updates == self._retrial_at:  # training may open a path that the trials missed
            self._retrial_at *= RETRIAL_FACTOR
            self._on_short_rows = {
                w: found for w, found in self._on_short_rows.items() if any(found)
            }

    def _has_the_same_graph(self, width: int) -> bool:
        """As in the narrowest rows."""
        if width > self._same_graph_up_to:
            narrow = self._fingerprint(NARROWEST)
            # Not at first, as the graph of a model that loops over its tokens grows with them.
            ahead = [LOOK_AHEAD * width] if self._same_graph_up_to > NARROWEST else []
            for tried in [*ahead, width]:
                wide = self._fingerprint(tried)
                if narrow and wide and narrow.holds_at(wide) and narrow.ops == wide.ops:
                    self._same_graph_up_to = tried
                    break
        return width <= self._same_graph_up_to

    def _on_another_graph(self, width: int) -> Refusals:
        narrow, wide = self._fingerprint(NARROWEST), self._fingerprint(width)
        refusals = Refusals()
        if not wide or wide.ops not in [narrow and narrow.ops, *self._other_graphs_tried]:
            refusals = self._current_trials().cutting(self._narrowest_like(width))
        if not (narrow and wide):
            return refusals._replace(trim="it cannot be traced, to see if their length matters")
        if not any(refusals):
            self._other_graphs_tried.append(wide.ops)
        return refusals if narrow.holds_at(wide) else refusals._replace(trim=DEPENDS_ON_LENGTH)

    def _narrowest_like(self, width: int) -> int:
        """A width that gives the same ops, so that a trial takes less memory."""
        wide = self._fingerprint(width)
        half = self._fingerprint(width // 2) if wide and width >= 2 * TRIAL_WIDTH else None
        return self._narrowest_like(width // 2) if wide and half and half.ops == wide.ops else width

    def _take_fingerprint(self, width: int) -> Fingerprint | None:
        with self._generators.untouched():
            return fingerprint(self._current_trials().twin, width)

    @cached_property
    def _has_plain_caches(self) -> bool:
        try:
            return keeps_every_token(new_caches(self._model))
        except Exception:  # the trial will say why
            return True

    def _current_trials(self) -> Trials:
        self._trials = self._trials or Trials(self._model, self._generators)
        return self._trials
