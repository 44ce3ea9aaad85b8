"""The loop of ``swiglu-mlx lora``: every token weighs the same, and no good file is lost."""

import json
import math
import re
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

from swiglu_mlx import step
from swiglu_mlx.cli import main, training
from swiglu_mlx.cli.updates import Updater
from tests.cli.runs import configure, trained, write_data
from tests.support import tiny_models
from tests.support.compare import assert_close
from tests.support.ranks import run_on_two_ranks

CUT_OFF = (300, 5)  # with SHORT, nothing in this row counts
SHORT = ["--max-seq-length", "257"]
# The command. It has no use for PyTorch, which transformers would take seconds to import.
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("swiglu_mlx", run_name="__main__")
"""


def files(folder="adapters"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def earlier_files(lora):
    """What an earlier run, with another config, left in the folder."""
    main([*lora, "--iters", "1", "--num-layers", "1"])
    return files()


def interrupt(monkeypatch, owner, name, at_call):
    original, calls = getattr(owner, name), []

    def interrupted(*args, **kwargs):
        calls.append(name)
        if len(calls) == at_call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


def test_padding_is_never_a_target(lora, monkeypatch):
    counts = []
    monkeypatch.setattr(training.TrainUI, "report_train", lambda *args: counts.append(args[-1]))
    main([*lora, *write_data([(6, 3)] * 4), "--iters", "1"])
    assert counts == [12]


def test_accumulated_batches_give_the_update_of_one_batch(lora):
    command = [*lora, *write_data([(4, 5), CUT_OFF, (4, 200)]), *SHORT]
    main([*command, "--batch-size", "3", "--iters", "2", "--adapter-path", "whole"])
    main([*command, "--batch-size", "1", "--iters", "6", "--grad-accumulation-steps", "3"])
    assert_close(trained("adapters"), trained("whole"), 1e-4)


def test_a_compiled_update_keeps_half_precision_weights_and_sums_in_float32():
    model = nn.Linear(1, 1, bias=False)
    model.weight = mx.zeros((1, 1), mx.bfloat16)
    updater = Updater(model, optim.SGD(learning_rate=1.0))
    for updates in (1, 2):
        for grad in [0.0] * 256 + [1.0] * 256:  # a mean in bfloat16 would drift from a half
            updater.add({"weight": mx.full((1, 1), grad, mx.bfloat16)}, tokens=1)
        updater.update()
        assert (model.weight.dtype, model.weight.item()) == (mx.bfloat16, -0.5 * updates)
        assert updater.optimizer.step == updates


def test_two_ranks_that_group_differently_give_the_update_of_one(lora, capsys):
    # The ranks take alternate rows. In the first batch only rank 0 splits its rows into groups,
    # and in the second nothing counts for rank 1.
    rows = [(4, 200), (4, 5), (4, 9), (4, 7), (4, 30), CUT_OFF, (9, 3), CUT_OFF]
    command = [*lora, *write_data(rows, valid=rows), *SHORT, "--steps-per-report", "1"]
    main([*command, "--adapter-path", "alone"])
    alone = capsys.readouterr().out

    first, second = run_on_two_ranks("-c", WITHOUT_TORCH, *command)
    assert "Peak memory" in first
    assert not second.strip()
    assert_close(trained("adapters"), trained("alone"), 1e-4)
    found, expected = (re.findall(r"(?<![\d.])\d\.\d{3}\b", text) for text in (first, alone))
    assert len(expected) == 3 + 2
    assert list(map(float, found)) == pytest.approx(list(map(float, expected)), abs=2e-3)


def test_a_batch_in_which_nothing_counts_changes_nothing(lora, capsys):
    configure(optimizer="adamw", batch_size=1, steps_per_report=1)  # it has momentum and decay
    main([*lora, *write_data([(4, 5)]), "--iters", "2", "--adapter-path", "without"])
    main([*lora, *write_data([(4, 5), CUT_OFF]), *SHORT, "--iters", "4"])
    assert_close(trained("adapters"), trained("without"))
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


def test_a_run_in_which_nothing_counts_saves_nothing(lora, earlier_files):
    with pytest.raises(SystemExit, match="no update was made"):
        main([*lora, *write_data([CUT_OFF] * 4), *SHORT, "--save-every", "1"])
    assert files() == earlier_files


@pytest.mark.parametrize(("iters", "cause"), [(1, "the trained weights"), (3, "iteration 2")])
def test_weights_that_are_not_finite_are_never_saved(lora, earlier_files, iters, cause):
    with pytest.raises(SystemExit, match=f"{cause} .* not finite"):
        main([*lora, "--learning-rate", "inf", "--iters", str(iters)])
    assert files() == earlier_files


def test_a_failed_write_spoils_no_file(lora, earlier_files, monkeypatch):
    def fill_the_disk(path, _):
        Path(path).write_bytes(b"half a file")
        raise OSError("No space left on device")

    monkeypatch.setattr(mx, "save_safetensors", fill_the_disk)
    with pytest.raises(SystemExit, match="No space left"):
        main(lora)
    assert files() == earlier_files


def test_ctrl_c_inside_a_trace_saves_the_last_update(lora, monkeypatch, capsys):
    command = [*lora, *write_data([(4, 5)] * 4)]
    main([*command, "--iters", "2", "--adapter-path", "two-steps"])
    interrupt(monkeypatch, step, "weighted_loss", at_call=3)
    assert main(command) == 130
    assert capsys.readouterr().out.endswith("Interrupted after 2 iterations. Saved to adapters.\n")
    assert_close(trained("adapters"), trained("two-steps"))
    assert files().keys() == files("two-steps").keys()


def test_ctrl_c_before_the_first_update_saves_nothing(lora, earlier_files, monkeypatch):
    interrupt(monkeypatch, step, "weighted_loss", at_call=1)
    assert main(lora) == 130
    assert files() == earlier_files


def test_training_resumes_from_the_file_that_it_replaces(lora):
    command = [*lora, *write_data([(4, 5)] * 4)]
    main([*command, "--iters", "2", "--adapter-path", "at-once"])
    main([*command, "--iters", "1"])
    main([*command, "--iters", "1", "--resume-adapter-file", "adapters/adapters.safetensors"])
    assert_close(trained("adapters"), trained("at-once"))


@pytest.mark.default_dispatch
def test_half_precision_experts_train_and_validate(lora, folders, capsys):
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
    }
    model = tiny_models.build("qwen3_moe", **experts)
    model.set_dtype(mx.bfloat16)
    shutil.copytree(folders[0], "experts")
    mx.save_safetensors("experts/model.safetensors", dict(tree_flatten(model.parameters())))
    config = {**tiny_models.CONFIG, **experts, "model_type": "qwen3_moe"}
    Path("experts/config.json").write_text(json.dumps(config))
    assert main([*lora, "--model", "experts", "--iters", "1", "--test"]) == 0
    loss = float(re.search(r"Test loss (\S+),", capsys.readouterr().out)[1])
    assert loss == pytest.approx(math.log(tiny_models.VOCABULARY), rel=0.1)
