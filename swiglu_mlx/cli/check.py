"""``swiglu-mlx check``: gather a report, and print it as text or JSON."""

import json
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib import metadata
from typing import Any

import mlx.core as mx

from ..backend import device
from ..gate import ACTIVATIONS, kernel_backend
from ..lm.patch import Report
from . import check_layer

_CPU_NOTE = (
    "On a CPU, large speed-ups come from avoiding MLX's slow half-precision and quantized\n"
    "matmuls. On a GPU, expect the gain to be memory."
)


def main(model: str | None, tokens: int, as_json: bool) -> int:
    with redirect_stdout(sys.stderr):  # a library's chatter must not spoil the JSON
        if model is None:
            results = check_layer.compare()
        else:
            from . import check_model

            results = check_model.compare(model, tokens)
    environment = _environment()
    if as_json:
        # JSON has no NaN or infinity, so they become strings.
        report = json.loads(json.dumps({"environment": environment, **results}), parse_constant=str)
        print(json.dumps(report, indent=2))
    else:
        body = _layer_text(results) if model is None else _model_text(results)
        note = [] if device.gpu_backend() else [_CPU_NOTE]
        verdict = "OK" if results["ok"] else "MISMATCH. Please report it, with the --json output."
        print(_table(list(environment.items())), *body, *note, verdict, sep="\n\n")
    return 0 if results["ok"] else 1


def _environment() -> dict[str, str]:
    backend = kernel_backend(ACTIVATIONS["silu"], mx.float32)
    name = mx.device_info().get("device_name", "unknown")
    return {
        **{package: _version(package) for package in ("swiglu-mlx", "mlx", "mlx-lm")},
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
    rows = [["dtype", "layer", "output", "gradients", ""]]
    for row in results["errors"]:
        errors = (f"{row[key]:.1e}" for key in ("output", "gradients"))
        rows.append([row["dtype"], row["layer"], *errors, "" if row["ok"] else "MISMATCH"])
    yield f"Relative error against float64 on the CPU\n{_table(rows)}"

    plain = {row["dtype"]: row["seconds"] for row in results["steps"] if row["layer"] == "plain"}
    rows = [["dtype", "layer", "time", "speed", "held", "peak"]]
    for row in results["steps"]:
        time = f"{row['seconds'] * 1e3:.1f} ms", f"{plain[row['dtype']] / row['seconds']:.2f}x"
        memory = _mib(row["held_bytes"]), _mib(row["peak_bytes"])
        rows.append([row["dtype"], row["layer"], *time, *memory])
    title = "Forward and backward, not compiled: {tokens} tokens, {dims} x {hidden_dims}"
    yield f"{title.format(**results['shape'])}\n{_table(rows)}"


def _model_text(results: dict[str, Any]) -> Iterator[str]:
    yield f"{results['model']} ({results['dtype']})\n{Report(**results['patch'])}"
    rows = [["", "loss", "time", "peak above the weights"]]
    for row in results["steps"]:
        time = f"{row['seconds']:.2f} s"
        rows.append([row["run"], f"{row['loss']:.5f}", time, _mib(row["peak_bytes"])])
    size, length = results["batch"]
    yield f"One compiled LoRA step on {size} x {length} tokens\n{_table(rows)}"
    yield "Relative difference: loss {loss_error:.1e}, gradients {gradient_error:.1e}".format(
        **results
    )


def _mib(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
