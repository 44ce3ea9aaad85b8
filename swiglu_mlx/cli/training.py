"""The loop of ``swiglu-mlx lora``, as mlx-lm's own loop cannot be given another step."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.cli_ui import TrainUI, rprint
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.trainer import iterate_batches
from mlx_lm.utils import maybe_set_recommended_wired_limit, save_config

from ..lm.patch import patch
from ..step import lm_value_and_grad
from .stock import one_line_errors
from .updates import Updater, sum_over_ranks


@dataclass
class Tally:
    """Sums over some batches, and over all ranks."""

    batches: int = 0
    tokens: int = 0
    summed_loss: float = 0.0
    seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        self.batches += other.batches
        self.tokens += other.tokens
        self.summed_loss += other.summed_loss
        self.seconds += other.seconds

    @property
    def loss(self) -> float:
        return self.summed_loss / self.tokens if self.tokens else math.nan


class Trainer:
    """``train`` and ``test`` stand in for mlx-lm's ``train`` and ``evaluate``."""

    def __init__(self, options: Any):
        self.options = options
        self.world = mx.distributed.init()
        self.trained, self.tested = Tally(), Tally()

    def train(
        self,
        model: nn.Module,
        optimizer: Any,
        train_dataset: Any,
        val_dataset: Any,
        training_callback: TrainingCallback | None,
        **_: Any,
    ) -> None:
        self._prepare(model)
        self.updater = Updater(model, optimizer)
        self.callback = training_callback or TrainingCallback()
        try:
            with TrainUI(self.options.iters, self.world.rank()) as self.display:
                self._loop(train_dataset, val_dataset)
        except KeyboardInterrupt:
            outcome = f"Saved to {self.options.adapter_path}" if self._save() else "Nothing to save"
            rprint(f"Interrupted after {self.trained.batches} iterations. {outcome}.")
            raise
        if not self._save():
            sys.exit(
                "swiglu-mlx: no update was made, so nothing was saved. Expected at least "
                "grad_accumulation_steps iterations, with a token that counts within "
                f"max_seq_length; received {self.trained.batches}, with {self.trained.tokens}."
            )

    def test(self, model: nn.Module, dataset: Any, progress_callback: Any, **_: Any) -> float:
        if not self.options.train:
            self._prepare(model)
        batches = self._batches("test", dataset, self.options.test_batches)
        self.tested = self._evaluate(batches, progress_callback or (lambda: None))
        return self.tested.loss

    def summary(self) -> str:
        work = self.trained if self.options.train else self.tested
        given = self.step.positions_given
        return (
            f"Peak memory: {mx.get_peak_memory() / 2**20:,.0f} MiB\n"
            f"Speed: {work.tokens / work.seconds:,.1f} counted tokens per second\n"
            f"Positions skipped: {1 - self.step.positions_run / given:.0%} in the blocks, "
            f"{1 - self.step.positions_scored / given:.0%} in the output head"
        )

    def _prepare(self, model: nn.Module) -> None:
        maybe_set_recommended_wired_limit()
        report = patch(model, recompute=self.options.recompute)
        rprint(f"swiglu-mlx, recompute={self.options.recompute}:\n{report}", flush=True)
        self.model = model
        self.step = lm_value_and_grad(model, checkpoint=bool(self.options.grad_checkpoint))

    def _loop(self, train_set: Any, valid_set: Any) -> None:
        options, recent = self.options, Tally()
        batches = self._batches("training", train_set, options.iters, loop=True)
        for iteration, batch in enumerate(batches, start=1):
            last = iteration == options.iters
            if valid_set and (iteration == 1 or last or iteration % options.steps_per_eval == 0):
                self._validate(iteration, valid_set)
            tally = self._learn(iteration, batch)
            self.trained.add(tally)
            recent.add(tally)
            self.display.advance()
            if recent.tokens and (last or iteration % options.steps_per_report == 0):
                self._report(iteration, recent)
                recent = Tally()
            if iteration % options.save_every == 0:
                numbered = f"{iteration:07d}_adapters.safetensors"
                if self._save(numbered):
                    self.display.report_save(Path(numbered))

    def _batches(self, name: str, dataset: Any, count: int, loop: bool = False) -> Iterator[Any]:
        """The first ``count`` of mlx-lm's batches, or all of them if that is -1."""
        size, length = self.options.batch_size, self.options.max_seq_length
        batches = iterate_batches(dataset, size, length, loop=loop, comm_group=self.world)
        with one_line_errors(f"make a batch of the {name} data"):
            for ids, lengths in islice(batches, None if count == -1 else count):
                # mlx-lm gives a row's length as its last position, which makes padding a target.
                yield ids, lengths - mx.array([0, 1])

    def _learn(self, iteration: int, batch: Any) -> Tally:
        start = time.perf_counter()
        self.model.train()
        (loss, tokens), grads = self.step(*batch)
        self.updater.add(grads, int(tokens))
        del grads  # so that the update may reuse their memory
        if iteration % self.options.grad_accumulation_steps == 0:
            self.updater.update()
        tally = self._finish_batch(loss, tokens, start)
        if not math.isfinite(tally.summed_loss):
            self._stop(f"the loss of iteration {iteration} is")
        return tally

    def _evaluate(self, batches: Iterator[Any], advance: Callable[[], Any]) -> Tally:
        self.model.eval()
        total = Tally()
        for batch in batches:
            start = time.perf_counter()
            total.add(self._finish_batch(*self.step.loss(*batch), start))
            advance()
        return total

    def _finish_batch(self, loss: mx.array, tokens: mx.array, start: float) -> Tally:
        all_tokens, summed_loss = sum_over_ranks(tokens), sum_over_ranks(loss * tokens)
        if mx.get_cache_memory() > self.options.clear_cache_threshold:
            mx.clear_cache()
        return Tally(1, all_tokens, summed_loss, time.perf_counter() - start)

    def _validate(self, iteration: int, dataset: Any) -> None:
        available = len(dataset) // self.options.batch_size
        wanted = self.options.val_batches
        with self.display.val_task(
            available if wanted == -1 else min(wanted, available)
        ) as advance:
            tally = self._evaluate(self._batches("validation", dataset, wanted), advance)
        self.display.report_val(iteration, tally.loss, tally.seconds)
        self.callback.on_val_loss_report(
            {"iteration": iteration - 1, "val_loss": tally.loss, "val_time": tally.seconds}
        )

    def _report(self, iteration: int, recent: Tally) -> None:
        speed = recent.tokens / recent.seconds
        self.display.report_train(iteration, recent.loss, speed, self.trained.tokens)
        self.callback.on_train_loss_report(
            {
                "iteration": iteration,
                "train_loss": recent.loss,
                "learning_rate": self.updater.optimizer.learning_rate.item(),
                "iterations_per_second": recent.batches / recent.seconds,
                "tokens_per_second": speed,
                "trained_tokens": self.trained.tokens,
                "peak_memory": mx.get_peak_memory() / 1e9,
            }
        )

    def _save(self, *copies: str) -> bool:
        """Save the weights of the last update, and return whether there has been one."""
        if self.updater.weights is None:
            return False
        weights = dict(tree_flatten(self.updater.weights))
        if not all(mx.isfinite(array).all() for array in weights.values()):
            self._stop("the trained weights are")
        if self.world.rank() == 0:
            folder = Path(self.options.adapter_path)
            with TemporaryDirectory(dir=folder) as drafts:  # a failed write must spoil nothing
                save_config(vars(self.options), Path(drafts, "adapter_config.json"))
                for name in ("adapters.safetensors", *copies):
                    mx.save_safetensors(Path(drafts, name), weights)
                for draft in list(Path(drafts).iterdir()):
                    draft.replace(folder / draft.name)
        return True

    def _stop(self, subject: str) -> None:
        sys.exit(
            f"swiglu-mlx: {subject} not finite, so {self.options.adapter_path} is left as it was "
            "last saved. Try a lower learning rate, or bfloat16 in place of float16."
        )
