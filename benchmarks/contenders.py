"""Each contender's training step for a whole model: ``(batch, lengths) -> (loss, gradients)``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner import trainer

import swiglu_mlx
from swiglu_mlx.lm.checkpointing import checkpointing

Step = Callable[[mx.array, mx.array], Any]


def compiled_step(model: nn.Module, loss: Callable[..., Any]) -> Step:
    """As mlx-lm's trainer compiles it, less the optimizer."""
    state, value_and_grad = [model.state, mx.random.state], nn.value_and_grad(model, loss)
    return mx.compile(lambda *batch: value_and_grad(model, *batch), inputs=state, outputs=state)


@contextmanager
def stock(model: nn.Module, checkpoint: bool) -> Iterator[Step]:
    block = type(model.layers[0])
    call = block.__call__
    if checkpoint:
        trainer.grad_checkpoint(model.layers[0])
    try:
        yield compiled_step(model, trainer.default_loss)
    finally:
        block.__call__ = call  # mlx-lm rewrites the class for good


@contextmanager
def ours(model: nn.Module, checkpoint: bool) -> Iterator[Step]:
    swiglu_mlx.patch(model, recompute=checkpoint)
    if hasattr(swiglu_mlx, "lm_value_and_grad"):
        yield swiglu_mlx.lm_value_and_grad(model, checkpoint=checkpoint)
    else:
        with checkpointing(model.layers if checkpoint else []):
            yield compiled_step(model, swiglu_mlx.lm_loss)


CONTENDERS = {"mlx-lm": stock, "ours": ours}
