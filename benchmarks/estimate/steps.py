"""The estimated cost of a contender's training steps."""

from copy import copy
from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from benchmarks.batches import PUBLIC_ROWS, Batch, Row, batches, even_rows
from benchmarks.contenders import CONTENDERS

from .graph import Op, record
from .models import MODELS, add_adapters, drop_weights, lazy_model
from .replay import Cost, replay
from .stand_ins import pretend_metal


@dataclass(frozen=True)
class Job:
    """What is trained, and on what."""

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
        model = lazy_model(MODELS[self.model])
        model.set_dtype(getattr(mx, self.dtype))
        if self.bits:
            nn.quantize(model, group_size=64, bits=self.bits)
        if not self.full_tuning:
            add_adapters(model, self.dropout)
        drop_weights(model)
        return model


@cache
def estimate(job: Job, who: str) -> Cost:
    """The highest peak of the job's steps, and the sums of their other counts."""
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
