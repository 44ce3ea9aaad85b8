"""``swiglu-mlx check``: gather a report, and print it as text or JSON."""

import argparse
import json
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from typing import Any

import mlx.core as mx

from .. import __version__, device
from ..gate import ACTIVATIONS, kernel_backend
from . import check_layer
from .memory import in_gib, limit_in_bytes

_COST_HEADINGS = ("peak above the weights", "time")
_CPU_NOTE = (
    "On a CPU, large speed-ups come from avoiding MLX's slow half-precision and quantized\n"
    "matmuls. That takes float32 copies of the weights, which can raise a small batch's peak.\n"
    "On a GPU, expect the gain to be memory."
)


def main(options: argparse.Namespace) -> int:
    """Each part of the text is printed once it is known, as the comparison may be slow."""
    report: dict[str, Any] = {"environment": _environment()}
    show = partial(print, sep="\n\n", end="\n\n", flush=True)
    # With --json, neither the text nor a library's chatter may spoil the output.
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        show(_table(list(report["environment"].items())))
        if options.model is None:
            report |= check_layer.compare()
            show(*_layer_text(report))
        else:
            from . import check_model

            limit = limit_in_bytes(options.memory_limit)
            report |= check_model.fit(options.model, limit)
            show(*_fit_text(report))
            report |= check_model.compare(report, options.tokens, options.grad_checkpoint)
            show(*_comparison_text(report))
        if device.is_cpu():
            show(_CPU_NOTE)
        print("OK" if report["ok"] else "MISMATCH. Please report it, with the --json output.")
    if options.json:  # JSON has no NaN or infinity, so they become strings
        print(json.dumps(json.loads(json.dumps(report), parse_constant=str), indent=2))
    return 0 if report["ok"] else 1


def _environment() -> dict[str, str]:
    backend = kernel_backend(ACTIVATIONS["silu"], mx.float32)
    name = mx.device_info().get("device_name", "unknown")
    return {
        "swiglu-mlx": __version__,
        **{package: _version(package) for package in ("mlx", "mlx-lm")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{device.gpu_backend() or 'cpu'} ({name})",
        "kernels": f"fused {backend} kernels" if backend else "MLX ops",
        "blas": "not used on a GPU" if device.gpu_backend() else device.describe_blas(),
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _layer_text(results: dict[str, Any]) -> Iterator[str]:
    if results["failed_kernels"]:
        yield f"Kernels that failed their trial: {', '.join(results['failed_kernels'])}"
    elif device.gpu_backend():
        yield "The kernels of every activation and dtype passed their trial."
    rows = [["dtype", "layer", "error of output", "error of worst gradient", ""]]
    for row in results["errors"]:
        errors = (f"{row[key]:.1e}" for key in ("output", "gradients"))
        rows.append([row["dtype"], row["layer"], *errors, "" if row["ok"] else "MISMATCH"])
    yield f"One layer's relative error against float64 (plain is MLX's autodiff)\n{_table(rows)}"

    plain = {row["dtype"]: row for row in results["steps"] if row["layer"] == "plain"}
    rows = [["dtype", "layer", "held for backward", *_COST_HEADINGS]]
    for row in results["steps"]:
        costs = _costs(row, plain[row["dtype"]])
        rows.append([row["dtype"], row["layer"], _mib(row["held_bytes"]), *costs])
    title = (
        "Forward and backward through {layers} layers of {dims} x {hidden_dims}, on {tokens} "
        "tokens, not compiled"
    )
    yield f"{title.format(**results['shape'])}\n{_table(rows)}"


def _fit_text(results: dict[str, Any]) -> Iterator[str]:
    yield f"{results['model']} ({results['dtype']})\n{results['patch_summary']}"
    limit, weights = in_gib(results["limit_bytes"]), in_gib(results["weight_bytes"])
    rows = [
        ["at full speed", f"{results['longest_row_at_full_speed']:,} tokens"],
        ["with checkpointing", f"{results['longest_row']:,} tokens"],
    ]
    yield f"The longest row for LoRA in {limit}, with {weights} of weights\n{_table(rows)}"


def _comparison_text(results: dict[str, Any]) -> Iterator[str]:
    if "not_compared" in results:
        yield f"Not compared with mlx-lm, as {results['not_compared']}."
        return
    rows = [["run", "loss", *_COST_HEADINGS]]
    for row in results["steps"]:
        rows.append([row["run"], f"{row['loss']:.5f}", *_costs(row, results["steps"][0])])
    kind = "checkpointed LoRA" if results["grad_checkpoint"] else "LoRA"
    title = (
        f"One compiled {kind} step on rows of {', '.join(map(str, results['row_tokens']))} tokens. "
        "The first quarter of each is a masked prompt."
    )
    yield f"{title}\n{_table(rows)}"
    yield (
        f"Relative difference between the runs: loss {results['loss_error']:.1e}, "
        f"gradients {results['gradient_error']:.1e}"
    )


def _costs(row: dict[str, Any], baseline: dict[str, Any]) -> list[str]:
    """The cells under ``_COST_HEADINGS``."""
    peak, time = _mib(row["peak_bytes"]), f"{row['seconds'] * 1e3:,.1f} ms"
    if row is baseline:
        return [peak, time]
    return [
        f"{peak} ({_ratio(baseline['peak_bytes'], row['peak_bytes'], 'less', 'more')})",
        f"{time} ({_ratio(baseline['seconds'], row['seconds'], 'faster', 'slower')})",
    ]


def _ratio(theirs: float, ours: float, better: str, worse: str) -> str:
    return f"{theirs / ours:.2f}x {better}" if ours <= theirs else f"{ours / theirs:.2f}x {worse}"


def _mib(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
