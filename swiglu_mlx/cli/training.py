"""The loop of ``swiglu-mlx lora``, as mlx-lm's own loop cannot be given another step."""

import json
import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.cli_ui import TrainUI, rprint

from ..transforms.private import overwrite_generator_state
from ..transforms.randomness import current_key, replaying
from . import data
from .memory import Peak
from .rows import Row
from .saving import ADAPTERS, Folder, Snapshot
from .signals import Signals
from .stock import refuse
from .updates import Updater


@dataclass(frozen=True)
class Totals:
    """Sums over some batches, and over all ranks."""

    batches: int = 0
    tokens: int = 0
    summed_loss: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def loss(self) -> float:
        return self.summed_loss / self.tokens if self.tokens else math.nan


class Trainer:
    """Trains and evaluates. An iteration is one batch, and a window is the batches of one update.

    Attributes:
        iteration, tokens: How many have been trained on, those before a resume included.
        trained: The training since this process started.
    """

    def __init__(self, model: Any, step: Any, options: Any, peak: Peak):
        self.model, self.step, self.options, self.peak = model, step, options, peak
        self.rank, self.signals = mx.distributed.init().rank(), Signals()
        self.iteration = self.tokens = 0
        self.trained = Totals()

    def train(
        self, splits: dict[str, list[Row]], optimizer: Any, folder: Folder, callback: Any
    ) -> None:
        self.updater, self.folder, self.callback = Updater(self.model, optimizer), folder, callback
        if self.options.resume:
            self._resume()
        mx.eval(self.updater.state())  # so that the first step leaves room for it
        with self.signals.noted(), TrainUI(self.options.iters, self.rank) as self.display:
            self._advance(self.iteration)
            try:
                self._loop(splits["train"], splits["valid"])
            finally:
                folder.save()

    def evaluate(
        self, batches: list[list[Row]], advance: Callable[[], Any], recurs: bool = False
    ) -> Totals:
        self.model.eval()
        self.step.remember = recurs
        total = Totals()
        with replaying(current_key()):  # so that training draws the same numbers without this
            for rows in batches:
                start = time.perf_counter()
                batch, weights = data.padded(rows, self.options.max_seq_length)
                with self.signals.interruptible():
                    loss, tokens = map(float, self.step.loss(batch, weights=weights))
                total += Totals(1, *self._over_ranks(loss, tokens), self._finish(start))
                advance()
                self._stop_if_asked()
        return total

    def _loop(self, train: list[Row], valid: list[Row]) -> None:
        options, recent, recurs = self.options, Totals(), data.recurs(train, self.options)
        every_batch = chain.from_iterable(data.epochs(train, options))
        batches = islice(every_batch, self.iteration, options.iters)
        while window := list(islice(batches, options.grad_accumulation_steps)):
            before, after = self.iteration, self.iteration + len(window)
            last = after == options.iters
            if before == 0 or last or _passes(options.steps_per_eval, before, after):
                self._validate(valid, after if before else 1)
            if len(window) < options.grad_accumulation_steps:
                self.folder.save()  # a longer run would fill this window, so it resumes from here
            recent += self._learn(window, recurs)
            self._advance(len(window))
            if recent.tokens and (last or _passes(options.steps_per_report, before, after)):
                self._report(recent)
                recent = Totals()
            if self.tokens and _passes(options.save_every, before, after):
                self.folder.save(copy := f"{after:07d}_{ADAPTERS}")
                self.display.report_save(Path(copy))
            self._stop_if_asked()

    def _learn(self, window: list[list[Row]], recurs: bool) -> Totals:
        start = time.perf_counter()
        self.model.train()
        self.step.remember = recurs
        batches = [data.padded(rows, self.options.max_seq_length) for rows in window]
        with self.signals.interruptible():
            (loss, own_tokens), grads = self.step.accumulate(batches)
            # A whole model's gradients are too large to hold at once.
            mx.eval(loss, None if self.options.fine_tune_type == "full" else grads)
        tokens, summed_loss = self._over_ranks(float(loss), float(own_tokens))
        self.iteration, self.tokens = self.iteration + len(window), self.tokens + tokens
        self.folder.unsaved = None  # so that the update may reuse the memory
        if not math.isfinite(summed_loss):
            self.folder.refuse_as_not_finite(f"the loss of iteration {self.iteration} is")
        if tokens:  # otherwise not even momentum or decay moves a weight
            grads = dict(tree_flatten(grads))
            self.updater.update(grads, float(own_tokens) / tokens, seed=self.iteration)
        if self.tokens:
            self.folder.unsaved = self._snapshot()
        totals = Totals(len(window), tokens, summed_loss, self._finish(start))
        self.trained += totals
        return totals

    def _over_ranks(self, loss: float, tokens: float) -> tuple[int, float]:
        counts, losses = zip(*_from_each_rank([tokens, loss * tokens]), strict=True)
        return int(sum(counts)), sum(losses)

    def _stop_if_asked(self) -> None:
        """The ranks stop together, as each would wait for the others."""
        if number := max(_from_each_rank(self.signals.received)):
            self.signals.received = number
            raise KeyboardInterrupt

    def _finish(self, start: float) -> float:
        self.peak.note()
        if mx.get_cache_memory() > self.options.clear_cache_threshold:
            mx.clear_cache()
        return time.perf_counter() - start

    def _advance(self, iterations: int) -> None:
        for _ in range(iterations):
            self.display.advance()

    def _validate(self, rows: list[Row], shown_iteration: int) -> None:
        if not (batches := data.sample(rows, self.options, self.options.val_batches)):
            return
        with self.display.val_task(len(batches)) as advance:
            totals = self.evaluate(batches, advance, recurs=True)
        self.display.report_val(shown_iteration, totals.loss, totals.seconds)
        self.callback.on_val_loss_report(
            {"iteration": shown_iteration - 1, "val_loss": totals.loss, "val_time": totals.seconds}
        )

    def _report(self, recent: Totals) -> None:
        speed = recent.tokens / recent.seconds
        self.display.report_train(self.iteration, recent.loss, speed, self.tokens)
        self.callback.on_train_loss_report(
            {
                "iteration": self.iteration,
                "train_loss": recent.loss,
                "learning_rate": self.updater.optimizer.learning_rate.item(),
                "iterations_per_second": recent.batches / recent.seconds,
                "tokens_per_second": speed,
                "trained_tokens": self.tokens,
                "peak_memory": self.peak.note() / 1e9,
            }
        )

    def _snapshot(self) -> Snapshot:
        progress = {
            "iteration": self.iteration,
            "tokens": self.tokens,
            "random": _from_each_rank(current_key().tolist()),
            "step": _from_each_rank(self.step.history),
        }
        return Snapshot(self.updater.state(), progress)

    def _resume(self) -> None:
        arrays, progress = self.folder.read_state()
        if any(other != progress for other in _from_each_rank(progress)):
            refuse(f"the ranks have different copies of {self.folder.path}")
        self.updater.restore(arrays)
        self.iteration, self.tokens = progress["iteration"], progress["tokens"]
        overwrite_generator_state(mx.array(progress["random"][self.rank], mx.uint32))
        self.step.history = progress["step"][self.rank]
        rprint(f"Resuming after iteration {self.iteration}")


def _passes(interval: int, before: int, after: int) -> bool:
    """Whether the iterations after ``before``, through ``after``, include a multiple of this."""
    return after // interval > before // interval


def _from_each_rank(value: Any) -> list[Any]:
    """Every rank's ``value``, which travels as JSON."""
    text = json.dumps(value).encode()
    with mx.stream(mx.cpu):
        longest: Any = mx.distributed.all_max(mx.array(len(text))).item()
        texts = mx.distributed.all_gather(mx.array(np.frombuffer(text.ljust(longest), np.uint8)))
        return [json.loads(bytes(text)) for text in texts.reshape(-1, longest)]
