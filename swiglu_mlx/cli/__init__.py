"""The ``swiglu-mlx`` command."""

import argparse
import importlib.util
import math
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from . import check, memory, process
from .measure import LEAST_TOKENS


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    Without ``argv`` this is the process's entry point, and may restart it with OpenBLAS loaded.
    """
    options, lora_flags = _parse(argv)
    needs_mlx_lm = options.command == "lora" or options.model is not None
    if needs_mlx_lm and not importlib.util.find_spec("mlx_lm"):
        sys.exit("swiglu-mlx: this needs mlx-lm. Install it with: pip install mlx-lm")
    if argv is None:
        process.restart_with_openblas()
    try:
        if options.command == "lora":
            from . import lora

            return lora.main(lora_flags)
        return check.main(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="swiglu-mlx", description="Train gated MLPs with MLX in less memory."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "compare with plain MLX on this machine, and say how long a row MODEL can train on"
    checker = commands.add_parser("check", help=summary, description=summary)
    checker.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="an mlx-lm model's folder or hub name (default: a stack of layers, with no download)",
    )
    checker.add_argument(
        "--tokens",
        type=int,
        default=1024,
        help="positions in MODEL's batch, padding included (default: %(default)s)",
    )
    checker.add_argument(
        "--grad-checkpoint", action="store_true", help="checkpoint MODEL's blocks in both runs"
    )
    checker.add_argument("--memory-limit", type=float, metavar="GB", help=memory.HELP)
    checker.add_argument("--json", action="store_true", help="print the report as JSON")
    commands.add_parser(
        "lora", add_help=False, help="fine-tune as mlx_lm.lora does, in less memory"
    )

    options, rest = parser.parse_known_args(argv)
    if options.command == "check":
        if rest:
            checker.error(f"unrecognized arguments: {' '.join(rest)}")
        if options.tokens < LEAST_TOKENS:
            checker.error(
                f"expected --tokens of at least {LEAST_TOKENS}, received {options.tokens}"
            )
        if (limit := options.memory_limit) is not None and not 0 < limit < math.inf:
            checker.error(f"expected a positive --memory-limit, received {limit}")
        if (options.grad_checkpoint or limit) and options.model is None:
            checker.error("expected a MODEL with --grad-checkpoint or --memory-limit")
    return options, rest
