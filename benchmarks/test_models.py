"""Whole models, and the commands."""

import json
import re
import subprocess
import sys
import sysconfig
from contextlib import nullcontext
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import llama
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

from benchmarks.workloads import evaluated
from swiglu_mlx import lm_loss, patch
from swiglu_mlx.backend import device
from swiglu_mlx.cli.measure import peak_bytes
from swiglu_mlx.lm.checkpointing import checkpointing

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPTS = Path(sysconfig.get_path("scripts"))
each_side = pytest.mark.parametrize("who", ["ours", "mlx-lm"])


def scale_model(blocks=16):
    """Llama-3-8B's proportions at 1/16 of its width, with rank-4 LoRA on every block."""
    sizes = {"hidden_size": 256, "intermediate_size": 896, "vocab_size": 8016}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": blocks}
    args = llama.ModelArgs("llama", rms_norm_eps=1e-5, tie_word_embeddings=False, **sizes, **heads)
    model = llama.Model(args).freeze()
    linear_to_lora_layers(model, blocks, {"rank": 4, "scale": 20.0, "dropout": 0.0})
    mx.eval(model.parameters())
    return model


@each_side
@pytest.mark.parametrize(
    ("checkpoint", "form", "batch"),
    [
        (False, "compiled", (32, 128)),
        (True, "compiled", (32, 128)),
        pytest.param(False, "eager", (32, 128), marks=pytest.mark.slow),
        (False, "compiled", (1, 256)),
        (False, "eager", (1, 256)),
    ],
    ids=str,
)
def test_scale_model(record, benchmark, monkeypatch, checkpoint, form, batch, who):
    model, loss, context = scale_model(), trainer.default_loss, nullcontext()
    if who == "ours":
        patch(model, recompute=checkpoint, strict=True)
        loss, context = lm_loss, checkpointing(model.layers if checkpoint else [])
    elif checkpoint:
        block = llama.TransformerBlock
        monkeypatch.setattr(block, "__call__", block.__call__)  # mlx-lm rewrites it for good
        trainer.grad_checkpoint(model.layers[0])
    size, length = batch
    inputs = mx.random.randint(0, 8016, (size, length + 1)), mx.array([[0, length]] * size)
    mx.eval(inputs)
    step = nn.value_and_grad(model, lambda: loss(model, *inputs))
    if form == "compiled":
        step = mx.compile(step, inputs=model.state, outputs=model.state)
    benchmark.group = row = f"{size} x {length} tokens, {form}" + ", checkpointed" * checkpoint
    with context:
        facts = {"table": "scale model", "row": row, "who": who, "peak": peak_bytes(step)}
        record(evaluated(step), once=size > 1, **facts)


@each_side
def test_generating_with_a_patched_model(record, benchmark, who):
    model, token = scale_model().eval(), mx.array([[1]])
    if who == "ours":
        patch(model)
    benchmark.group = row = "one token through a patched model in eval mode"
    record(evaluated(lambda: model(token)), table="interfaces", row=row, who=who)


def test_patching(record):
    model = scale_model(blocks=80)
    record(lambda: patch(model), table="start-up", row="`patch` on 80 blocks")


def run(*command):
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", printed)  # without colours


@pytest.mark.parametrize("module", ["mlx.nn", "swiglu_mlx"])
def test_import(record, module):
    command = sys.executable, "-c", f"import {module}"
    record(lambda: run(*command), table="start-up", row=f'`python -c "import {module}"`')


def test_check_command(record):
    command = SCRIPTS / "swiglu-mlx", "check"
    record(lambda: run(*command), once=True, table="start-up", row="`swiglu-mlx check`")


# Runs a command's entry point, so that both sides report their peak in the same way.
WITH_PEAK = """
import sys, mlx.core as mx, mlx_lm.lora, swiglu_mlx.cli
who = sys.argv.pop(1)
swiglu_mlx.cli.main(["lora", *sys.argv[1:]]) if who == "ours" else mlx_lm.lora.main()
print("peak", mx.get_peak_memory())
"""


@pytest.mark.slow
@each_side
@pytest.mark.parametrize("kind", ["LoRA", "QLoRA"])
def test_fine_tuning_smollm2(record, benchmark, monkeypatch, tmp_path, kind, who):
    if sys.platform == "linux" and device.has_fast_blas():
        monkeypatch.setenv("LD_PRELOAD", device.OPENBLAS)
    model, adapters = SMOLLM2, tmp_path / "adapters"
    if kind == "QLoRA":
        model = tmp_path / "4-bit"
        run(SCRIPTS / "mlx_lm.convert", "--hf-path", SMOLLM2, "--mlx-path", model, "-q")
    texts = (" ".join(f"{n} times {m} is {n * m}." for m in range(2, 22)) for n in range(2, 42))
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    flags = "--train --iters 20 --batch-size 2 --max-seq-length 129 --steps-per-report 1"
    paths = "--model", model, "--data", tmp_path, "--adapter-path", adapters
    printed = []
    benchmark.group = f"SmolLM2 {kind}"
    record(
        lambda: printed.append(run(sys.executable, "-c", WITH_PEAK, who, *flags.split(), *paths)),
        once=True,
        table="fine-tuning",
        row=kind,
        who=who,
    )
    losses = re.findall(r"(\d+\.\d+) [▼▲]", printed[0])
    assert len(losses) == 20, printed[0]
    prompt = "--prompt", "7 times 8 is", "--max-tokens", "4", "--ignore-chat-template"
    generated = run(
        SCRIPTS / "mlx_lm.generate", "--model", model, "--adapter-path", adapters, *prompt
    )
    assert re.search("Generation: [1-4] tokens", generated)
    benchmark.extra_info.update(
        losses=list(map(float, losses)), tokens=20 * 2 * 128, peak=int(printed[0].split()[-1])
    )
