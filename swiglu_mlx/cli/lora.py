"""``swiglu-mlx lora``, from top to bottom."""

import math
import os
import shlex
import signal
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm import lora as stock
from mlx_lm.cli_ui import make_console, print_lora_run_header, rprint
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.utils import load_adapters, print_trainable_parameters
from mlx_lm.utils import maybe_set_recommended_wired_limit
from tqdm import tqdm

from .. import device
from ..lm.patch import patch
from ..step import lm_value_and_grad
from . import data, forecast, memory, process
from .options import parse
from .rows import Row
from .saving import Folder
from .stock import load_model, one_line_errors, refuse
from .trainable import build_optimizer, is_quantized, make_trainable
from .training import Totals, Trainer


def main(argv: Sequence[str]) -> int:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    with one_line_errors("continue"):
        options = parse(argv)
        limit = memory.limit_in_bytes(options.memory_limit)
        with memory.cache_within(limit) as for_arrays:
            return _run(options, for_arrays, memory.Peak(limit))


def _run(options: Any, limit: int, peak: memory.Peak) -> int:
    if process.blas_is_slow():
        rprint(f"BLAS: {device.describe_blas()}")
    rprint("Loading pretrained model")
    trust = {"trust_remote_code": options.trust_remote_code}
    model, tokenizer = load_model(options.model, tokenizer_config=dict(trust), **trust)
    rprint("Loading datasets")
    splits = data.load(options, tokenizer)

    if options.train:
        make_trainable(model, options)
        if mx.distributed.init().rank() == 0:
            print_lora_run_header(make_console(), options)
        print_trainable_parameters(model)
    elif options.adapter_path:  # an empty path tests the model as it is
        load_adapters(model, options.adapter_path)
    maybe_set_recommended_wired_limit()
    report = patch(model, recompute=bool(options.recompute))
    rprint(f"swiglu-mlx, recompute={bool(options.recompute)}:\n{report}")
    for split, rows in splits.items():
        rprint(*data.describe(split, rows, options), sep="\n", flush=True)
    step_limit = None if options.recompute is False else limit  # to fit, the step may recompute
    if options.train and step_limit:
        rprint(*forecast.describe(model, splits["train"], options, limit), sep="\n", flush=True)
    checkpoint = bool(options.grad_checkpoint)
    step = lm_value_and_grad(model, checkpoint=checkpoint, memory_limit=step_limit)
    trainer = Trainer(model, step, options, peak)

    try:
        if options.train:
            _train(trainer, splits, Folder(options, data.fingerprint(splits["train"], tokenizer)))
        tested = _test(trainer, splits["test"]) if options.test else Totals()
    except KeyboardInterrupt:
        rprint(f"Interrupted after {trainer.iteration} iterations.")
        return 128 + (trainer.signals.received or signal.SIGINT)
    _print_summary(trainer.trained if options.train else tested, step, peak)
    if options.train:
        _print_next_steps(options, is_quantized(model), is_chat=bool(splits["train"][0].roles))
    return 0


def _train(trainer: Trainer, splits: dict[str, list[Row]], folder: Folder) -> None:
    options = trainer.options
    optimizer = build_optimizer(options)
    with folder.claimed():
        callback = stock.get_reporting_callbacks(
            options.report_to,
            project_name=options.project_name,
            log_dir=options.adapter_path,
            config=vars(options),
        )
        try:
            trainer.train(splits, optimizer, folder, callback or TrainingCallback())
        finally:
            if folder.set_aside:
                rprint(f"The files of an earlier run are now in {folder.set_aside}.")
            if saved := folder.saved_iteration:
                advice = " To go on, add --resume." if saved < options.iters else ""
                rprint(f"Saved iteration {saved} to {folder.path}.{advice}")
    if not trainer.tokens:
        refuse("no token counted in these iterations, so nothing was saved")


def _test(trainer: Trainer, rows: list[Row]) -> Totals:
    batches = data.sample(rows, trainer.options, trainer.options.test_batches)
    with tqdm(total=len(batches), desc="Calculating loss...", disable=trainer.rank > 0) as bar:
        tested = trainer.evaluate(batches, bar.update)
    rprint(f"Test loss {tested.loss:.3f}, Test ppl {math.exp(tested.loss):.3f}.")
    return tested


def _print_summary(work: Totals, step: Any, peak: memory.Peak) -> None:
    rprint(f"Peak memory: {peak.note() / 2**20:,.0f} MiB")
    if work.tokens and (given := step.positions_given):
        rprint(
            f"Speed: {work.tokens / work.seconds:,.1f} counted tokens per second\n"
            f"Positions skipped: {1 - step.positions_run / given:.0%} in the blocks, "
            f"{1 - step.positions_scored / given:.0%} in the output head"
        )
    if saved := [f"{part:.0%} on {on}" for on, part in step.work_saved.items() if part >= 0.005]:
        rprint(f"Work saved: {', '.join(saved)}")


def _print_next_steps(options: Any, quantized: bool, is_chat: bool) -> None:
    flags = shlex.join(["--model", options.model, "--adapter-path", options.adapter_path])
    flags += " --trust-remote-code" if options.trust_remote_code else ""
    template = "" if is_chat else " --ignore-chat-template"
    # Quantizing the fused weights again would round most of the tuning away.
    precision = " --dequantize" if quantized else ""
    rprint(f"To generate:\n  mlx_lm.generate {flags}{template} --prompt 'Hello, who are you?'")
    rprint(f"To fuse into one model:\n  mlx_lm.fuse {flags}{precision}")
