"""``swiglu-mlx lora``: mlx-lm's own command, with the patch and the tiled loss.

mlx-lm has no hook for this, so a few of its names are rebound while it runs.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import lora as stock
from mlx_lm.tuner import trainer

from ..backend import device
from ..lm.checkpointing import checkpointing
from ..lm.loss import lm_loss
from ..lm.patch import patch
from . import blas


def main(argv: Sequence[str]) -> int:
    replacements: dict[str, Any] = {
        "build_parser": partial(_parser, stock.build_parser()),
        "run": partial(_run, stock.run),
        "train_model": partial(_train_model, stock.train_model),
        "train": _train,
        "evaluate": partial(trainer.evaluate, loss=lm_loss),
    }
    with ExitStack() as undo:
        undo.enter_context(mock.patch.multiple(stock, **replacements))
        undo.enter_context(mock.patch.object(sys, "argv", ["swiglu-mlx lora", *argv]))
        undo.enter_context(mock.patch.dict(os.environ))
        stock.main()
    return 0


def _parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.prog = "swiglu-mlx lora"
    parser.add_argument(
        "--recompute",
        action="store_true",
        default=None,  # leaves it to the config file
        help="Hold only each MLP's input, for two more matmuls. Implied by --grad-checkpoint.",
    )
    return parser


def _run(run: Any, options: Any) -> None:
    if not isinstance(options.recompute, bool | None):
        sys.exit(f"Expected recompute to be true or false, received {options.recompute!r}.")
    options.recompute = bool(options.recompute or options.grad_checkpoint)
    if blas.is_slow():
        _say(f"BLAS: {device.describe_blas()}")
    run(options)
    _say(f"Peak memory: {mx.get_peak_memory() / 2**20:,.0f} MiB")


def _train_model(train_model: Any, options: Any, model: nn.Module, *rest: Any) -> None:
    report = patch(model, recompute=options.recompute)
    _say(f"swiglu-mlx, recompute={options.recompute}:\n{report}")
    train_model(options, model, *rest)


def _train(model: nn.Module, args: trainer.TrainingArgs, **rest: Any) -> None:
    with checkpointing(model.layers if args.grad_checkpoint else []):
        trainer.train(model, args=replace(args, grad_checkpoint=False), loss=lm_loss, **rest)


def _say(text: str) -> None:
    if mx.distributed.init().rank() == 0:
        print(text, flush=True)
