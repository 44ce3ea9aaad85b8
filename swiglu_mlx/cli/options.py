"""The options of ``swiglu-mlx lora``: mlx-lm's flags and config files, with none ignored."""

import argparse
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from mlx_lm import lora as stock

from . import memory
from .stock import one_line_errors, refuse

_DESCRIPTION = (
    "Fine-tune a language model as mlx_lm.lora does, in less memory. It takes the same flags, "
    "config files and data, and its adapters load in mlx-lm. It gives the model the lean backward "
    "pass, leaves out padding, and computes logits only for the tokens that count."
)
# The options that we act on. They are listed, so that one which a later mlx-lm adds is refused.
# These decide what a run learns, so --resume needs them unchanged.
DECISIVE = (
    *("model", "fine_tune_type", "num_layers", "lora_parameters", "seed", "batch_size"),
    *("optimizer", "optimizer_config", "learning_rate", "lr_schedule", "grad_accumulation_steps"),
    *("max_seq_length", "mask_prompt", "assistant_only"),
)
_FEATURES = ("prompt_feature", "completion_feature", "chat_feature", "text_feature")
_OTHERS = (
    *("config", "train", "test", "iters", "adapter_path", "resume", "resume_adapter_file"),
    *("data", "hf_dataset", *_FEATURES),
    *("steps_per_report", "steps_per_eval", "save_every", "val_batches", "test_batches"),
    *("report_to", "project_name", "trust_remote_code"),
    *("grad_checkpoint", "recompute", "memory_limit", "clear_cache_threshold"),
)
_SECTIONS = {
    "lora_parameters": ("rank", "scale", "dropout", "keys"),
    "lr_schedule": ("name", "arguments", "warmup", "warmup_init"),
    "optimizer_config": ("adam", "adamw", "muon", "sgd", "adafactor"),
    "hf_dataset": ("path", "config", "train_split", "valid_split", "test_split", *_FEATURES),
}
_SWITCHES = (
    *("train", "test", "resume", "mask_prompt", "assistant_only"),
    *("grad_checkpoint", "recompute", "trust_remote_code"),
)
_AMOUNTS = ("learning_rate", "scale", "dropout")
_LEAST = {
    **dict.fromkeys(("iters", "batch_size", "grad_accumulation_steps"), 1),
    **dict.fromkeys(("steps_per_report", "steps_per_eval", "save_every"), 1),
    **dict.fromkeys(("num_layers", "val_batches", "test_batches"), -1),
    "max_seq_length": 2,
    "seed": 0,
    "rank": 1,
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Flags come before the config file, and that before mlx-lm's defaults."""
    parser = _parser()
    flags, unset = parser.parse_args(argv), parser.parse_args([])
    for name, value in vars(flags).items():
        if name not in DECISIVE + _OTHERS and value != getattr(unset, name):
            refuse(f"mlx-lm's --{name.replace('_', '-')} is not supported here")
    config = _read_config(flags.config) if flags.config else {}
    defaults: dict[str, Any] = stock.CONFIG_DEFAULTS
    parser.set_defaults(**defaults | config)
    options = parser.parse_args(argv)
    if options.recompute is None and options.grad_checkpoint:
        options.recompute = True
    adapters = defaults["lora_parameters"] | options.lora_parameters
    options.lora_parameters = None if options.fine_tune_type == "full" else adapters
    _check(options)
    _refuse_overruled(flags, options)
    return options


def _parser() -> argparse.ArgumentParser:
    parser = stock.build_parser()
    parser.prog, parser.description = "swiglu-mlx lora", _DESCRIPTION
    ours = parser.add_argument_group("added by swiglu-mlx")
    ours.add_argument(
        "--assistant-only",
        action="store_true",
        help="Train on every assistant turn and tool call of a chat, and on nothing else. "
        "--mask-prompt trains on the last message alone.",
    )
    ours.add_argument(
        "--resume",
        action="store_true",
        help="Continue the run in --adapter-path, as if it had never stopped.",
    )
    ours.add_argument(
        "--recompute",
        action=argparse.BooleanOptionalAction,
        help="Hold only each MLP's input, for two more matmuls. Default: on with "
        "checkpointing, where it costs nothing more. --no-recompute also keeps the run from "
        "checkpointing by itself.",
    )
    ours.add_argument("--memory-limit", type=float, metavar="GB", help=memory.HELP)
    return parser


def _read_config(path: str) -> dict[str, Any]:
    with one_line_errors(f"read {path}"):
        config = yaml.load(Path(path).read_bytes(), stock.yaml_loader) or {}
    _check_keys(config, DECISIVE + _OTHERS, path)
    for section, known in _SECTIONS.items():
        given = config.get(section) or {}
        for part in given if isinstance(given, list) else [given]:  # data sets may be several
            _check_keys(part, known, f"{section} in {path}")
    return {name: value for name, value in config.items() if value is not None}


def _check_keys(config: Any, known: Collection[str], place: str) -> None:
    if not isinstance(config, dict):
        refuse(f"expected {place} to have keys and values, received {config!r}")
    if unknown := [key for key in config if key not in known]:
        refuse(f"{place} has the unknown keys {unknown}. Expected {', '.join(sorted(known))}")


def _check(options: argparse.Namespace) -> None:
    for name in _SWITCHES:
        if (value := getattr(options, name)) not in (True, False, None):
            refuse(f"expected {name} to be true or false, received {value!r}")
    for name, value in (vars(options) | (options.lora_parameters or {})).items():
        if name in _LEAST and not (isinstance(value, int) and value >= _LEAST[name]):
            least = _LEAST[name]
            refuse(f"expected {name} to be a whole number of at least {least}, received {value!r}")
        if name in _AMOUNTS and not (isinstance(value, int | float) and value >= 0):
            refuse(f"expected {name} to be a number of at least 0, received {value!r}")
        if name == "keys" and not isinstance(value, list | None):
            refuse(f"expected lora_parameters' keys to be a list, received {value!r}")
    if options.test and not options.test_batches:
        refuse("expected test_batches of at least 1, or -1 for all, received 0")
    limit = options.memory_limit
    if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
        refuse(f"expected memory_limit to be a positive number of GiB, received {limit!r}")
    if not options.train and (options.resume or not options.test):
        refuse("expected --train, or --test without --resume")


def _refuse_overruled(flags: argparse.Namespace, options: argparse.Namespace) -> None:
    if flags.data and getattr(options, "hf_dataset", None):
        refuse("--data would be ignored, as the config has hf_dataset")
    if flags.learning_rate is not None and options.lr_schedule:
        refuse("--learning-rate would be ignored, as the config has lr_schedule")
    if options.memory_limit and options.recompute is False:
        refuse("--memory-limit could not be kept with --no-recompute")
    relative = (options.optimizer_config.get("adafactor") or {}).get("relative_step", True)
    if flags.learning_rate is not None and options.optimizer == "adafactor" and relative:
        refuse("--learning-rate would be ignored, unless Adafactor's relative_step is false")
