"""Before training: what the longest rows will take, or which flags would make them fit."""

from collections.abc import Iterator
from typing import Any

import mlx.nn as nn
import numpy as np

from ..step import Step
from .memory import bytes_in, in_gib, step_for_forecasts
from .rows import Row
from .stock import refuse
from .trainable import build_optimizer
from .updates import Updater


def describe(model: nn.Module, rows: list[Row], options: Any, limit: int) -> Iterator[str]:
    """Lines that say how the run will fit in ``limit`` bytes. If it cannot, the command stops."""
    # What follows a row's last counted token is never run.
    lengths = [len(np.trim_zeros(row.counts[: options.max_seq_length], "b")) for row in rows]
    longest = max(lengths)
    step, optimizer_bytes = _step_and_optimizer_bytes(model, options, limit)
    weights = f"the weights and the optimizer take {in_gib(bytes_in(model) + optimizer_bytes)}"
    if not (step and (forecast := step.forecast(longest))):
        remedies = ", or ".join(_remedies(model, step, options, limit, longest))
        refuse(
            f"rows of {longest:,} tokens do not fit in the memory limit of {in_gib(limit)}, as "
            f"{weights}. Try {remedies or 'a smaller or quantized model, or more --memory-limit'}"
        )
    yield f"memory: the limit is {in_gib(limit)}, of which {weights}"
    peak = in_gib(forecast.peak_bytes + optimizer_bytes)
    yield f"  the longest row, of {longest:,} tokens, is predicted to peak at {peak}"
    if not forecast.checkpointed:
        yield "  no row needs a block checkpointed"
        return
    yield (
        f"  it has {forecast.checkpointed} of {forecast.blocks} blocks checkpointed, "
        f"for {forecast.extra_work:.0%} more work"
    )
    at_full_speed = step.longest_row(longest, at_full_speed=True)
    if count := sum(length <= at_full_speed for length in lengths):
        yield f"  the {count:,} rows of up to {at_full_speed:,} tokens run at full speed"


def _step_and_optimizer_bytes(
    model: nn.Module, options: Any, limit: int
) -> tuple[Step | None, int]:
    """The optimizer's state stays lazy, as it may be what does not fit."""
    size = bytes_in(Updater(model, build_optimizer(options)).state()["optimizer"])
    return step_for_forecasts(model, bool(options.grad_checkpoint), limit - size), size


def _remedies(
    model: nn.Module, step: Step | None, options: Any, limit: int, tokens: int
) -> Iterator[str]:
    """It freezes blocks as it goes, so the model cannot be trained afterwards."""
    if step and (longest := step.longest_row(tokens)):
        yield f"--max-seq-length {max(2, int(0.9 * longest))}"  # the next run measures anew
    blocks = options.num_layers if options.num_layers > 0 else len(model.layers)
    while blocks := blocks // 2:
        for block in model.layers[:-blocks]:
            block.freeze()
        step, _ = _step_and_optimizer_bytes(model, options, limit)
        if step and step.forecast(tokens):
            yield f"--num-layers {blocks}"
            return
