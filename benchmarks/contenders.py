"""Each contender's training step for a whole model: ``(batch, lengths) -> (loss, gradients)``.

A contender is a context manager of the model, and of whether to checkpoint its blocks.
"""

import importlib.util
import io
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner import trainer

import swiglu_mlx

Step = Callable[[mx.array, mx.array], Any]
UNSLOTH = importlib.util.find_spec("unsloth_zoo")


def compiled_step(model: nn.Module, loss: Callable[..., Any]) -> Callable[..., Any]:
    """As mlx-lm's trainer compiles it, less the optimizer."""
    state = [model.state, mx.random.state]
    return mx.compile(partial(nn.value_and_grad(model, loss), model), inputs=state, outputs=state)


@contextmanager
def stock_checkpointing(model: nn.Module, checkpoint: bool) -> Iterator[None]:
    block = type(model.layers[0])
    with mock.patch.object(block, "__call__", block.__call__):  # mlx-lm replaces it for good
        if checkpoint:
            trainer.grad_checkpoint(model.layers[0])
        yield


@contextmanager
def stock(model: nn.Module, checkpoint: bool) -> Iterator[Step]:
    with stock_checkpointing(model, checkpoint):
        yield compiled_step(model, trainer.default_loss)


@contextmanager
def unsloth(model: nn.Module, checkpoint: bool) -> Iterator[Step]:
    """Unsloth's chunked loss and its checkpointing, in mlx-lm's compiled step."""
    utils = _unsloth_utils()
    with redirect_stdout(io.StringIO()):
        value_and_grad = compiled_step(model, utils.make_cce_loss_fn(model))

    def step(batch: mx.array, lengths: mx.array) -> Any:
        ends_after = lengths + mx.array([0, 1])
        return value_and_grad(batch, ends_after, None, _unsloth_positions(batch, lengths))

    with mock.patch.object(mx.random, "bernoulli", mx.random.bernoulli):  # which it replaces
        if checkpoint:
            utils.apply_gradient_checkpointing(model)
        try:
            yield step
        finally:
            utils.remove_gradient_checkpointing(model)


def _unsloth_utils() -> ModuleType:
    # The package's own __init__ wants a Mac or a GPU. Its mlx subpackage works without it.
    sys.modules.setdefault("unsloth_zoo", importlib.util.module_from_spec(UNSLOTH))
    return importlib.import_module("unsloth_zoo.mlx.utils")


def _unsloth_positions(batch: mx.array, lengths: mx.array) -> mx.array | None:
    """Its trainer gives the head only the counted positions, in 256s, if that halves the work."""
    width = batch.shape[1] - 1
    counted = [
        row * width + position - 1
        for row, (first, last) in enumerate(lengths.tolist())
        for position in range(first, last + 1)
    ]
    capacity = 256 * math.ceil(len(counted) / 256)
    if 2 * capacity > len(batch) * width:
        return None
    return mx.array(counted + [-1] * (capacity - len(counted)))


@contextmanager
def ours(model: nn.Module, checkpoint: bool, **options: Any) -> Iterator[Step]:
    """What ``swiglu-mlx lora`` runs."""
    swiglu_mlx.patch(model, recompute=checkpoint, strict=True)
    yield swiglu_mlx.lm_value_and_grad(model, checkpoint=checkpoint, **options)


CONTENDERS = {"mlx-lm": stock, **({"unsloth": unsloth} if UNSLOTH else {}), "ours": ours}
