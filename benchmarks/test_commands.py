"""The commands, each in a process of its own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from swiglu_mlx.backend import device

ROOT = Path(__file__).parent.parent
DATA = ROOT / "benchmarks" / "data" / "wikisql"
ROWS, BATCH = 200, 4


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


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


@pytest.mark.slow
@pytest.mark.parametrize("who", ["mlx-lm", "ours"])
def test_fine_tuning(record, benchmark, smollm2, tmp_path, who):
    facts = tmp_path / "facts.json"
    flags = [
        *("--model", smollm2, "--data", DATA, "--adapter-path", tmp_path / "adapters"),
        *("--mask-prompt", "--batch-size", BATCH),
    ]

    def train(steps=ROWS // BATCH):
        python("-m", "benchmarks.run_lora", who, facts, "--train", "--iters", steps, *flags)

    # One step builds the kernels, which MLX keeps on disk for both sides.
    record(train, "fine-tuning", {}, who, warm_up=lambda: train(1), rounds=1)
    # One yardstick for both, which also shows that the adapters load in mlx-lm.
    printed = python("-m", "mlx_lm", "lora", "--test", "--test-batches", -1, *flags)
    [test_loss] = re.findall(r"Test loss (\d+\.\d+)", printed)
    benchmark.extra_info.update(json.loads(facts.read_text()), test_loss=float(test_loss))
