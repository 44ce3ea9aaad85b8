"""The estimated cost of a contender's training steps."""

import gc
from copy import copy
from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from benchmarks.batches import PUBLIC_ROWS, Batch, Row, batches, even_rows
from benchmarks.contenders import CONTENDERS
from benchmarks.models import MODELS, add_adapters, lazy_model
from swiglu_mlx.cli import check_layer
from swiglu_mlx.transforms.trees import arrays_in

from .graph import Op, record
from .replay import Cost, replay
from .stand_ins import pretend_metal


@dataclass(frozen=True)
class Job:
    """What is trained, and on what. The command's help explains each field."""

    model: str
    batch: int = 1
    tokens: int = 2048
    data: str | None = None
    data_rows: int = 64
    dtype: str = "bfloat16"
    bits: int | None = None
    dropout: float = 0.0
    checkpoint: bool = False
    full_tuning: bool = False

    def rows(self) -> list[Row]:
        if self.data:
            return PUBLIC_ROWS[self.data][: self.data_rows]
        return even_rows(self.batch, self.tokens)

    def weightless_model(self) -> nn.Module:
        """The model, with a view of a single zero for each parameter."""
        model = lazy_model(MODELS[self.model], self.dtype, self.bits)
        if not self.full_tuning:
            add_adapters(model, dropout=self.dropout)
        model.apply(lambda array: mx.broadcast_to(mx.array(0, array.dtype), array.shape))
        mx.eval(model.parameters())
        return model

    def resident_bytes(self) -> int:
        """The weights, the adapters, and the two moments that Adam keeps for whatever it trains."""
        model = self.weightless_model()
        moments = 2 * arrays_in(model.trainable_parameters())
        return sum(array.nbytes for array in arrays_in(model.parameters()) + moments)


def prepare_process() -> None:
    """For a process that only estimates."""
    gc.freeze()  # collecting among so many small objects would take a third of the time
    gc.set_threshold(200_000)


@cache
def estimate(job: Job, who: str) -> Cost:
    """The highest peak of the job's steps, and the sums of their other counts.

    Call it only in a process that computes nothing else: see ``pretend_metal``.
    """
    model, inputs, total = job.weightless_model(), batches(job.rows(), job.batch), Cost()
    weights = tree_map(copy, model.parameters())
    with pretend_metal(), CONTENDERS[who](model, job.checkpoint) as step:

        def ops_of(batch: Batch) -> list[Op]:
            # A compiled step leaves unevaluated state, which would bring its ops into the next.
            model.update(tree_map(copy, weights))
            mx.random.seed(0)
            return record(step, *batch)

        ops_of(inputs[0])  # whatever a step tries out at first use is no part of its cost
        for batch in inputs:
            total.add(replay(ops_of(batch)))
    return total


def estimate_check(layer: str, dtype: str) -> Cost:
    """The cost of the stack that ``swiglu-mlx check`` measures on a GPU."""
    step = check_layer.stack_step(layer, dtype, check_layer.GPU_SHAPE)
    with pretend_metal():
        record(step)  # as above
        return replay(record(step))
