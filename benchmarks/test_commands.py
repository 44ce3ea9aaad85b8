"""The commands, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.tuner import datasets, trainer

from swiglu_mlx import device

ROOT = Path(__file__).parent.parent
DATA = ROOT / "benchmarks" / "data" / "wikisql"
ROWS, BATCH = 200, 4


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.fixture(autouse=True)
def same_blas(monkeypatch):
    """Ours would load OpenBLAS by itself, and mlx-lm would not."""
    if sys.platform == "linux" and device.has_fast_blas():
        monkeypatch.setenv("LD_PRELOAD", device.OPENBLAS)


@pytest.mark.parametrize("module", ["mlx.nn", "swiglu_mlx"])
def test_import(record, module):
    row = {"what": f'`python -c "import {module}"`'}
    record(lambda: python("-c", f"import {module}"), "start-up", row)


def test_check(record):
    row = {"what": "`swiglu-mlx check`"}
    record(lambda: python("-m", "swiglu_mlx", "check"), "start-up", row, rounds=1)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """A float32 copy: on a Linux CPU, mlx-lm is over ten times as slow in bfloat16."""
    folder = tmp_path_factory.mktemp("smollm2") / "float32"
    paths = "--hf-path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--mlx-path", folder
    python("-m", "mlx_lm", "convert", *paths, "--dtype", "float32")
    yield folder
    for path in folder.glob("*.safetensors"):  # pytest would keep them for several runs
        path.unlink()


def held_out_loss(folder, adapters):
    """The same measure for both sides, in mlx-lm, but without its target in the padding."""

    def loss(model, batch, lengths):
        return trainer.default_loss(model, batch, lengths - mx.array([0, 1]))

    model, tokenizer = mlx_lm.load(str(folder), adapter_path=str(adapters))
    rows = list(map(json.loads, (DATA / "test.jsonl").read_text().splitlines()))
    dataset = datasets.create_dataset(rows, tokenizer, SimpleNamespace(mask_prompt=True))
    return trainer.evaluate(model, datasets.CacheDataset(dataset), BATCH, -1, loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize("who", ["mlx-lm", "ours"])
def test_fine_tuning(record, benchmark, smollm2, tmp_path, who):
    facts, adapters = tmp_path / "facts.json", tmp_path / "adapters"
    flags = [
        *("--model", smollm2, "--data", DATA, "--adapter-path", adapters),
        *("--train", "--mask-prompt", "--batch-size", BATCH),
    ]

    def train(steps=ROWS // BATCH):
        python("-m", "benchmarks.run_lora", who, facts, *flags, "--iters", steps)

    # One step builds the kernels, which MLX keeps on disk for both sides.
    record(train, "fine-tuning", {}, who, warm_up=lambda: train(1), rounds=1)
    benchmark.extra_info.update(json.loads(facts.read_text()))
    benchmark.extra_info["test_loss"] = held_out_loss(smollm2, adapters)
