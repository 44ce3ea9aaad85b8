"""What a model allows: splitting a batch, trimming its rows, sharing a start, and remembering.

Each is tried when first needed, on a copy. If a trial raises, the answer is no.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import mlx.nn as nn

from ..transforms.blanks import can_fill
from ..transforms.trees import snapshot
from .caches import keeps_every_token, new_caches
from .fingerprint import Fingerprint, fingerprint
from .trials import Trials, count_frozen_blocks
from .twin import HostGenerators

TRIAL_WIDTH = 32
SHARING_TRIAL_WIDTH = 48
NARROWEST = 13  # narrower than any group, and odd, so that no constant matches by chance


class Refusals(NamedTuple):
    """Why not, or None. Each also rules out those after it."""

    split: str | None = None
    trim: str | None = None  # which padding and remembering need too


class Allowed:
    """It holds for as long as the model's outline does."""

    def __init__(self, model: nn.Module, generators: HostGenerators) -> None:
        self._model, self._generators = model, generators
        self._trials: Trials | None = None
        self._updates, self._next_trials_at = 0, 4
        self._on_small_batches: Refusals | None = None
        self._tried_ops: list[Any] = []  # the graphs that trials have covered
        self._widest_allowed, self._narrowest_refused = 0, (math.inf, Refusals())
        self._widest_shared = 0
        self._reason_not_to_share: str | None = None
        self._fingerprint = cache(self._take_fingerprint)
        self._try_once = cache(self._try)

    def refusals(self, width: int) -> Refusals:
        """For batches of at most ``width`` positions."""
        if self._on_small_batches is None:
            self._on_small_batches = self._cutting_trials(min(width, TRIAL_WIDTH))
        if self._on_small_batches.split:
            return self._on_small_batches
        refused_at, refusals = self._narrowest_refused
        if width <= self._widest_allowed:
            refusals = Refusals()
        elif width < refused_at:
            refusals = self._examine(width)
            if any(refusals):
                self._narrowest_refused = width, refusals
            else:
                self._widest_allowed = width
        return refusals._replace(trim=refusals.trim or self._on_small_batches.trim)

    def reason_not_to_share(self, width: int, with_gradient: bool) -> str | None:
        """For batches that may be trimmed."""
        small = min(width, SHARING_TRIAL_WIDTH)
        if not self._reason_not_to_share and width > self._widest_shared:
            # A window may apply only with a cache, or only without, so that shows in long rows.
            is_plain = self._has_plain_caches and self._ops_at(width) == self._ops_at(NARROWEST)
            self._reason_not_to_share = self._try_once(
                Trials.start_shared, small if is_plain else width
            )
            self._widest_shared = width
        if self._reason_not_to_share or not with_gradient:
            return self._reason_not_to_share
        if not can_fill():
            return "this release of MLX does not allow it"
        return self._try_once(Trials.start_differentiated, small)

    @cached_property
    def frozen_blocks(self) -> int:
        """How many blocks, from the first, give a row the same output at every call."""
        try:
            with self._generators.untouched():
                return count_frozen_blocks(snapshot(self._model), TRIAL_WIDTH)
        except Exception:  # the model's own code ran
            return 0

    def end_call(self, had_gradient: bool) -> None:
        """Trained weights may open a path that the trials could not see, so those run again."""
        self._trials = None  # its copy of the model would keep old weights alive
        self._updates += had_gradient
        if self._updates == self._next_trials_at:
            self._next_trials_at *= 4
            if not any(self._on_small_batches or ()):
                self._on_small_batches = None

    def _examine(self, width: int) -> Refusals:
        if width <= NARROWEST:
            return Refusals()
        narrow, wide = self._fingerprint(NARROWEST), self._fingerprint(width)
        refusals = Refusals()
        # Ops that the small trials did not run are tried at the width where they appear.
        ops = self._ops_at(width)
        if width > TRIAL_WIDTH and ops not in [self._ops_at(NARROWEST), *self._tried_ops]:
            refusals = self._cutting_trials(width)
            self._tried_ops += [] if any(refusals) else [ops]
        if narrow is None or wide is None:
            return refusals._replace(trim="it cannot be traced, to see if their length matters")
        if not narrow.holds_at(wide):
            return refusals._replace(trim="what it computes depends on their length")
        return refusals

    def _ops_at(self, width: int) -> Any:
        found = self._fingerprint(width)
        return found.ops if found else width

    def _take_fingerprint(self, width: int) -> Fingerprint | None:
        with self._generators.untouched():
            return fingerprint(self._current_trials().twin, width)

    def _cutting_trials(self, width: int) -> Refusals:
        if reason := self._try(Trials.rows_apart, width):
            return Refusals(split=reason)
        return Refusals(trim=self._try(Trials.rows_trimmed, width))

    @cached_property
    def _has_plain_caches(self) -> bool:
        try:
            return keeps_every_token(new_caches(self._model))
        except Exception:  # the trial will say why
            return True

    def _try(self, trial: Callable[[Trials, int], str | None], width: int) -> str | None:
        try:
            return trial(self._current_trials(), width)
        except Exception as error:  # the model's own code ran
            return f"a trial raised {type(error).__name__}: {error}"

    def _current_trials(self) -> Trials:
        self._trials = self._trials or Trials(self._model, self._generators)
        return self._trials
