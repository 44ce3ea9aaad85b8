"""A training step that computes only what its results depend on, and each such thing once.

A call reads its rows, chooses a plan for them (choose.py), and runs it (running/plans.py).
docs/design.md has a map of this folder.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..lm.loss import Lengths, checked_bounds
from ..lm.trunk import blocks_of
from ..settings import positive_integer
from .budget import Budget, Forecast, Room
from .choose import Batch, Choice, Chooser
from .planning.history import History
from .planning.planner import NOTHING
from .planning.rows import read_rows
from .probes import queueing_up_to
from .runner import Runner, Runners
from .running.plans import Run
from .running.remembered import Remembered
from .tally import Tally

Loss = tuple[mx.array, mx.array]  # the mean cross-entropy, and how many tokens it covers


def lm_value_and_grad(
    model: nn.Module,
    *,
    max_tokens: int = 2048,
    checkpoint: bool = False,
    memory_limit: int | None = None,
) -> "Step":
    """Return ``step(batch, lengths=None, *, weights=None) -> ((loss, n_tokens), grads)``.

    It gives what ``nn.value_and_grad(model, lm_loss)`` does, for less work and memory. It compiles
    inside, so do not wrap it in ``mx.compile``. It sees every later change to the model.

    Args:
        model: Maps token ids, (batch, length), to logits, (batch, length, vocabulary).
        max_tokens: The most positions to run at once. A longer row goes alone.
        checkpoint: Run each of ``model.layers`` again in the backward pass, with the same dropout.
        memory_limit: In bytes, weights included. The step checkpoints as little as keeps it within
            this, and uses spare room to remember what the frozen blocks give each row.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected model to be an nn.Module, received {type(model).__name__}.")
    if not isinstance(checkpoint, bool):
        raise TypeError(f"Expected checkpoint to be True or False, received {checkpoint!r}.")
    if checkpoint and not blocks_of(model):
        raise ValueError(
            f"checkpoint=True needs the blocks in model.layers, which {type(model).__name__} lacks."
        )
    if isinstance(memory_limit, float) and math.isfinite(memory_limit):  # such as 10e9
        memory_limit = int(memory_limit)
    limit = None if memory_limit is None else positive_integer("memory_limit", memory_limit)
    return Step(model, positive_integer("max_tokens", max_tokens), checkpoint, limit)


class Step(Tally):
    """What ``lm_value_and_grad`` returns.

    Attributes:
        remember: Whether to remember the frozen blocks' output. It needs a memory limit.
    """

    def __init__(
        self, model: nn.Module, max_tokens: int, checkpoint: bool, memory_limit: int | None
    ) -> None:
        super().__init__()
        self._model, self._max_tokens = model, max_tokens
        self._remembered = Remembered()
        self._budget = Budget(model, memory_limit or math.inf, self._remembered)
        make_room = self._budget.make_room if memory_limit else None
        self._runners = Runners(model, partial(Runner, model, checkpoint, make_room))
        # Calls with no gradient have their own, so that validating changes no training plan.
        self._training_history, self._scoring_history = History(), History()
        self.remember = memory_limit is not None

    def __call__(
        self, batch: mx.array, lengths: Lengths = None, *, weights: mx.array | None = None
    ) -> tuple[Loss, Any]:
        return self._value_and_grad([self._read(batch, lengths, weights)], self._max_tokens)

    def accumulate(self, batches: Sequence[tuple[mx.array, mx.array | None]]) -> tuple[Loss, Any]:
        """The step for several ``(batch, weights)`` as one batch. Their widths may differ.

        No group is larger than the largest of them.
        """
        if not batches:
            raise ValueError("Expected at least one batch to accumulate, received none.")
        read = [self._read(batch, None, weights) for batch, weights in batches]
        largest = max(batch.size for batch, _ in batches) if len(batches) > 1 else self._max_tokens
        return self._value_and_grad(read, min(self._max_tokens, largest))

    def loss(
        self, batch: mx.array, lengths: Lengths = None, *, weights: mx.array | None = None
    ) -> Loss:
        """The loss alone, in the model's current mode."""
        rows = self._read(batch, lengths, weights)
        count = sum(row.counted(0) for row in rows)
        shares = mx.array([row.weights for row in rows], mx.float32) / max(count, 1)
        return (shares * self._losses(rows)[:, 1:]).sum(), mx.array(count)

    def logprobs(
        self, batch: mx.array, lengths: Lengths = None, *, weights: mx.array | None = None
    ) -> mx.array:
        """The log-probability of each token of ``batch``, in float32. 0 where none counts."""
        return 0 - self._losses(self._read(batch, lengths, weights))  # negating would give -0

    def forecast(self, tokens: int) -> Forecast | None:
        """What one row of so many ``tokens`` would take under the memory limit, if it would fit."""
        if self._budget.limit == math.inf:
            raise ValueError("A forecast needs a memory_limit.")
        return self._budget.forecast(self._runners.current(), tokens)

    def longest_row(self, most: int, *, at_full_speed: bool = False) -> int:
        """The most tokens, up to ``most``, that a row may have under the memory limit."""
        return self._budget.longest_row(self._runners.current(), most, at_full_speed)

    @property
    def history(self) -> dict[str, Any]:
        """What plans depend on, as JSON. A step that is given it draws the same dropout masks."""
        return self._training_history.as_json()

    @history.setter
    def history(self, saved: dict[str, Any]) -> None:
        self._training_history = History(**saved)

    def _value_and_grad(self, batches: list[Batch], max_tokens: int) -> tuple[Loss, Any]:
        count = mx.array(sum(row.counted(0) for batch in batches for row in batch))
        with self._planned(batches, max_tokens, True) as (runner, run):
            if not run.groups:
                zeros = tree_map(mx.zeros_like, self._model.trainable_parameters())
                return (mx.array(0.0), count), zeros
            run_group = (
                runner.group_pass.value_and_grad if runner.keeps_changing else runner.compiled
            )
            loss, grads = run.value_and_grad(run_group, runner.costs.has_large_gradients)
        return (loss, count), grads

    def _losses(self, rows: Batch) -> mx.array:
        with self._planned([rows], self._max_tokens, False) as (runner, run):
            return run.losses(runner.group_pass.losses)

    @contextmanager
    def _planned(
        self, batches: list[Batch], max_tokens: int, with_gradient: bool
    ) -> Iterator[tuple[Runner, Run]]:
        """Plans a call, keeps it within the memory limit as it runs, and counts its work."""
        runner, rows = self._runners.current(), [row for batch in batches for row in batch]
        room = self._budget.room(runner, with_gradient, self.remember)
        choice, longest = Choice(rows, NOTHING), max(row.width for row in rows)
        try:
            if longest and room.alone > 0:
                history = self._training_history if with_gradient else self._scoring_history
                chooser = Chooser(batches, runner, history, room, max_tokens, with_gradient)
                with nullcontext() if room == Room() else queueing_up_to(0):  # for its trials
                    choice = chooser.choose()
        finally:
            runner.allowed.end_call(with_gradient)
        if longest and not choice.plan.groups:
            raise self._budget.too_long(runner, longest + 1, with_gradient)

        recall, recalled = None, self._remembered.positions_recalled
        if choice.remembers:
            self._remembered.forget_if_stale(runner.group_pass)
            recall = partial(
                self._remembered.recall, runner.group_pass, choice.rows, choice.recurring
            )
        with self._budget.running(choice.plan, runner.memory(with_gradient), room):
            yield runner, Run(self._model, choice.rows, choice.plan.groups, recall)
        recalled = self._remembered.positions_recalled - recalled
        self._count(rows, choice.plan.groups, recalled, runner.costs, with_gradient)

    def _read(self, batch: mx.array, lengths: Lengths, weights: mx.array | None) -> Batch:
        bounds = checked_bounds(batch, lengths, weights)
        try:
            mx.async_eval(batch, bounds, weights, self._model.state)
        except ValueError as error:
            raise ValueError(
                "The step from lm_value_and_grad cannot run inside mx.compile or another "
                "transform, as it reads the lengths to choose its shapes. It compiles inside, so "
                "call it directly, or compile nn.value_and_grad(model, lm_loss) instead."
            ) from error
        return read_rows(
            batch.tolist(), bounds.tolist(), None if weights is None else weights.tolist()
        )
