"""All that is compiled for a model, and known about it, for as long as its outline is the same."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.nn as nn

from ..lm.trunk import blocks_of
from ..transforms.trees import outline
from .allowed import Allowed
from .costs import costs_of
from .planning.memory import Memory
from .probes import Probes
from .running.compiled import Compiled
from .running.generators import HostGenerators
from .running.group import GroupPass

KEPT_RUNNERS = 4  # so that validating, or switching adapters off and on, drops no trace
RECENT_CALLS = 8


class Runner:
    def __init__(
        self, model: nn.Module, checkpoint: bool, make_room: Callable[[float], None] | None
    ) -> None:
        """``make_room`` is given if there is a memory limit."""
        self._model, self._checkpoint, self._make_room = model, checkpoint, make_room
        self._generators = HostGenerators(model)
        self.costs = costs_of(model, checkpoint)
        self.allowed = Allowed(model, self._generators)
        self.group_pass = GroupPass(
            model, lambda: self.allowed.frozen_blocks, make_room is not None
        )
        self.compiled = Compiled(
            self.group_pass.value_and_grad, model, self._generators, enabled=True
        )
        self.memory = cache(self._new_memory)
        self.keeps_changing = False

    def _new_memory(self, with_gradient: bool) -> Memory:
        checkpoint_all = self._checkpoint and with_gradient
        frozen = self.allowed.frozen_blocks if checkpoint_all or self._make_room else 0
        others = len(blocks_of(self._model)) - frozen
        probes = Probes(self._model, self._generators, with_gradient, self._make_room)
        return Memory(frozen, others, checkpoint_all, probes.curves(others))


class Runners:
    """Finds the runner for the model as it is now."""

    def __init__(self, model: nn.Module, new_runner: Callable[[], Runner]) -> None:
        self._model, self._new_runner = model, new_runner
        self._kept: deque[tuple[Any, Runner]] = deque(maxlen=KEPT_RUNNERS)
        self._were_new: deque[bool] = deque(maxlen=RECENT_CALLS)

    def current(self) -> Runner:
        """If the model changes at most calls, a trace or a trial would not last."""
        now = outline(self._model)
        index = next((i for i, (seen, _) in enumerate(self._kept) if seen == now), None)
        self._were_new.append(index is None)
        if index is None:
            runner = self._new_runner()
        else:
            runner = self._kept[index][1]
            del self._kept[index]
        runner.keeps_changing = index is None and sum(self._were_new) >= KEPT_RUNNERS
        self._kept.append((now, runner))
        return runner
