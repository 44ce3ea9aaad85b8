"""The ``swiglu-mlx`` command."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence

from . import blas, check


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    Without ``argv`` this is the process's entry point, and may restart it with OpenBLAS loaded.
    """
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "lora":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command == "check" and options.tokens < 1:
        parser.error(f"expected --tokens to be positive, received {options.tokens}")
    needs_mlx_lm = options.command == "lora" or options.model is not None
    if needs_mlx_lm and not importlib.util.find_spec("mlx_lm"):
        sys.exit("swiglu-mlx: this needs mlx-lm. Install it with: pip install mlx-lm")
    if argv is None:
        blas.restart_with_openblas()
        if options.command == "check":
            os.environ.setdefault("MLX_ENABLE_TF32", "0")  # its errors would hide ours
    if options.command == "lora":
        from . import lora

        return lora.main(rest)
    return check.main(options.model, options.tokens, as_json=options.json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="swiglu-mlx", description="Train gated MLPs with MLX in less memory."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "compare results, time and memory with plain MLX on this machine"
    checker = commands.add_parser("check", help=summary, description=summary)
    checker.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="an mlx-lm model's folder or hub name (default: one layer, with no download)",
    )
    checker.add_argument(
        "--tokens", type=int, default=1024, help="tokens in MODEL's batch (default: %(default)s)"
    )
    checker.add_argument("--json", action="store_true", help="print the report as JSON")
    commands.add_parser(
        "lora", add_help=False, help="mlx_lm.lora, with the lean backward pass and the tiled loss"
    )
    return parser
