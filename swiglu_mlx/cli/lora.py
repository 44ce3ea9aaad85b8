"""``swiglu-mlx lora``: mlx-lm's own command, with its loop replaced by ours.

mlx-lm has no hook for this, so a few of its names are rebound while it runs.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mlx_lm import lora
from mlx_lm.cli_ui import rprint
from mlx_lm.tuner.datasets import load_dataset
from mlx_lm.utils import save_config

from .. import device
from . import process
from .stock import load_model, one_line_errors, rebound
from .training import Trainer

_DESCRIPTION = (
    "Fine-tune a language model as mlx_lm.lora does, in less memory. It takes the same flags, "
    "config files and data, and its adapters load in mlx-lm. It gives the model the lean backward "
    "pass, leaves out padding, and computes logits only for the tokens that count."
)
_COUNTS = (
    "iters",
    "batch_size",
    "grad_accumulation_steps",
    "steps_per_report",
    "steps_per_eval",
    "save_every",
)


def main(argv: Sequence[str]) -> int:
    with (
        one_line_errors("continue"),
        rebound(sys, argv=["swiglu-mlx lora", *argv]),
        rebound(lora, build_parser=partial(_extended, lora.build_parser())),
        rebound(lora, run=partial(_run, lora.run)),
    ):
        lora.main()
    return 0


def _extended(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.prog, parser.description = "swiglu-mlx lora", _DESCRIPTION
    parser.add_argument_group("added by swiglu-mlx").add_argument(
        "--recompute",
        action=argparse.BooleanOptionalAction,
        help="Hold only each MLP's input, for two more matmuls. Default: on with "
        "--grad-checkpoint, where it costs nothing more, and otherwise off.",
    )
    return parser


def _run(stock_run: Callable[[Any], None], options: Any) -> None:
    _check(options)
    if options.recompute is None:
        options.recompute = bool(options.grad_checkpoint)
    if process.blas_is_slow():
        rprint(f"BLAS: {device.describe_blas()}")
    trainer = Trainer(options)
    with rebound(
        lora,
        load=load_model,
        load_dataset=_load_data,
        save_config=_try_config,
        train=trainer.train,
        evaluate=trainer.test,
    ):
        stock_run(options)
    rprint(trainer.summary())


def _check(options: Any) -> None:
    if not isinstance(options.recompute, bool | None):
        sys.exit(
            f"swiglu-mlx: expected recompute to be true or false, received {options.recompute!r}."
        )
    for name in _COUNTS:
        value = getattr(options, name)
        if not isinstance(value, int | float) or value < 1:
            sys.exit(f"swiglu-mlx: expected {name} to be at least 1, received {value!r}.")


def _load_data(options: Any, tokenizer: Any) -> Any:
    advice = (
        "Give a folder whose train.jsonl, valid.jsonl and test.jsonl have one JSON object on each "
        "line, or a Hugging Face name, which needs the datasets package."
    )
    with one_line_errors(f"load the data {getattr(options, 'hf_dataset', options.data)!r}", advice):
        return load_dataset(options, tokenizer)


def _try_config(config: dict[str, Any], _path: Any) -> None:
    """The config is saved only with weights, as older weights in the folder still need theirs."""
    save_config(config, os.devnull)
