"""The estimated cost of a contender's training run."""

import gc
import random
from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from benchmarks.batches import (
    PUBLIC_ROWS,
    Batch,
    Row,
    batches,
    even_rows,
    with_one_prompt,
    with_weights,
)
from benchmarks.contenders import CONTENDERS, Step
from benchmarks.models import ADAPTED_BLOCKS, MODELS, add_adapters, lazy_model

from .costs import Cost
from .stand_ins import pretend_metal


@dataclass(frozen=True)
class Job:
    """What is trained, and on what."""

    model: str
    batch: int = 1
    tokens: int = 2048  # in each row, unless there is data
    data: str | None = None  # the public set whose lengths the rows have
    data_rows: int = 256
    masked: bool = True  # whether the data's prompts are left out of the loss
    shared: int = 0  # how many tokens start every row
    prompt: int = 0  # with no data: how many masked tokens start every row of a batch
    sort: bool = False  # the rows, by length
    epochs: int = 1
    accumulate: int = 1  # batches to an update
    blocks: int = ADAPTED_BLOCKS
    dtype: str = "bfloat16"
    bits: int | None = None
    dropout: float = 0.0
    checkpoint: bool = False
    full_tuning: bool = False
    memory_limit: float | None = None  # GiB, for our step

    def rows(self) -> list[Row]:
        if self.prompt:
            return even_rows(self.data_rows, self.tokens, self.prompt)
        if not self.data:
            return even_rows(self.batch, self.tokens)
        rows = PUBLIC_ROWS[self.data][: self.data_rows]
        rows = [(first if self.masked else 1, length) for first, length in rows]
        return sorted(rows, key=lambda row: row[1]) if self.sort else rows

    def windows(self) -> list[list[Batch]]:
        """The batches of each update. As in both commands, each epoch has them in a new order."""
        epoch = batches(self.rows(), self.batch, shared=self.shared)
        if self.prompt:
            epoch = list(map(with_one_prompt, epoch))
        shuffler = random.Random(0)
        run = [batch for _ in range(self.epochs) for batch in shuffler.sample(epoch, len(epoch))]
        return [run[i : i + self.accumulate] for i in range(0, len(run), self.accumulate)]

    def lazy_model(self) -> nn.Module:
        model = lazy_model(MODELS[self.model], self.dtype, self.bits)
        if not self.full_tuning:
            add_adapters(model, self.blocks, self.dropout)
        return model


def prepare_process() -> None:
    """For a process that only estimates."""
    gc.freeze()  # collecting among so many small objects would take a third of the time
    gc.set_threshold(200_000)


@cache
def estimate(job: Job, who: str) -> Cost:
    """The counts of all the job's steps, and their peak, with the weights and Adam's moments.

    A run under a memory limit counts from its very start. Any other leaves out what its first step
    tries out. Call it only in a process that computes nothing else: see ``pretend_metal``.
    """
    windows = job.windows()
    limit = {"memory_limit": int(job.memory_limit * 2**30)} if job.memory_limit else {}
    with pretend_metal() as meter:
        model = job.lazy_model()
        moments = [tree_map(mx.zeros_like, model.trainable_parameters()) for _ in range(2)]
        mx.eval(model.parameters(), moments)
        with CONTENDERS[who](model, job.checkpoint, **limit) as step:
            if not limit:
                run_window(step, windows[0])
            meter.restart()
            for window in windows:
                run_window(step, window)
        return meter.cost()


def run_window(step: Step, window: list[Batch]) -> None:
    if hasattr(step, "accumulate"):
        mx.eval(step.accumulate(list(map(with_weights, window))))
    else:
        for batch in window:
            mx.eval(step(*batch))
