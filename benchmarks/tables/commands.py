"""Both commands on SmolLM2 in float32, each timed as a whole process on this machine."""

import ctypes.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import NamedTuple

import mlx.core as mx
import mlx_lm
from mlx_lm.tuner import datasets, trainer

from . import ROOT, markdown, number

DATA = ROOT / "benchmarks" / "data"
MODEL, ADAPTED_BLOCKS, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 4
COMMANDS = {"mlx-lm": "mlx_lm", "ours": "swiglu_mlx"}
# Runs a package as `python -m` would, then prints MLX's peak.
RUN_AND_PRINT_PEAK = """
import atexit, runpy, sys, mlx.core as mx
atexit.register(lambda: print(mx.get_peak_memory()))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


class Run(NamedTuple):
    data: str
    rows: int
    epochs: int


RUNS = {
    "WikiSQL: 32 rows, 4 epochs": Run("wikisql", 32, 4),
    "airline: 8 rows, 1 epoch": Run("airline", 8, 1),
}


def commands() -> str:
    if sys.platform == "linux":  # ours would load OpenBLAS by itself, and mlx-lm would not
        os.environ["LD_PRELOAD"] = ctypes.util.find_library("openblas") or ""
    with TemporaryDirectory() as name:
        model = Path(name) / "model"
        paths = "--hf-path", MODEL, "--mlx-path", model
        _python("-m", "mlx_lm", "convert", *paths, "--dtype", "float32")
        for who in COMMANDS:  # builds the CPU kernels, which MLX keeps on disk
            _train(who, model, Run("wikisql", BATCH, 1))
        return markdown([{"run": name} | _compare(model, run) for name, run in RUNS.items()])


def _compare(model: Path, run: Run) -> dict[str, str]:
    theirs, ours = (_train(who, model, run) for who in COMMANDS)
    losses = (f"{_held_out_loss(model, side.adapters, run):.3f}" for side in (theirs, ours))
    return {
        "mlx-lm (s)": number(theirs.seconds),
        "ours (s)": number(ours.seconds),
        "mlx-lm ÷ ours": f"**{theirs.seconds / ours.seconds:.2f}**",
        "peak: mlx-lm; ours (MiB)": "; ".join(number(side.peak / 2**20) for side in (theirs, ours)),
        "test loss: mlx-lm; ours": "; ".join(losses),
    }


def _train(who: str, model: Path, run: Run) -> SimpleNamespace:
    """mlx-lm takes a row at a time, which is its fastest, and updates as often as we do."""
    folder = model.with_name("-".join(map(str, [who, *run])))
    folder.mkdir()
    lines = (DATA / run.data / "train.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "train.jsonl").write_bytes(b"".join(lines[: run.rows]))
    batch = BATCH if who == "ours" else 1
    flags = [
        *("--model", model, "--data", folder, "--adapter-path", folder / "adapters"),
        *("--train", "--mask-prompt", "--num-layers", ADAPTED_BLOCKS, "--batch-size", batch),
        *("--grad-accumulation-steps", BATCH // batch, "--iters", run.epochs * run.rows // batch),
    ]
    start = time.perf_counter()
    output = _python("-c", RUN_AND_PRINT_PEAK, COMMANDS[who], "lora", *flags)
    seconds = time.perf_counter() - start
    return SimpleNamespace(
        seconds=seconds, peak=int(output.split()[-1]), adapters=folder / "adapters"
    )


def _python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def _held_out_loss(model_folder: Path, adapters: Path, run: Run) -> float:
    """The same measure for both sides, in mlx-lm, but without its target in the padding."""

    def loss(model, batch, lengths):
        return trainer.default_loss(model, batch, lengths - mx.array([0, 1]))

    model, tokenizer = mlx_lm.load(str(model_folder), adapter_path=str(adapters))
    rows = list(map(json.loads, (DATA / run.data / "test.jsonl").read_bytes().splitlines()))
    dataset = datasets.create_dataset(rows, tokenizer, SimpleNamespace(mask_prompt=True))
    return trainer.evaluate(model, datasets.CacheDataset(dataset), 1, -1, loss=loss)
