"""No run of ``swiglu-mlx lora`` loses good weights, and a resumed one ends as if unbroken."""

import json
import os
import shutil
import signal
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models import llama

from swiglu_mlx.cli import main, training
from tests.cli.runs import configure, files, save_model, trained, write_data
from tests.support import tiny_models
from tests.support.compare import assert_close
from tests.support.ranks import run_on_two_ranks

ROWS = [(4, 5), (9, 3), (2, 40), (6, 6), (3, 8)]
STATE_VERSION_1 = Path(__file__).parents[1] / "data" / "run_state_v1.safetensors"
# Three runs in a process: unbroken; with SIGTERM for rank 1 alone; and resumed.
STOP_AND_RESUME = """
import os, signal, sys
sys.modules["torch"] = None
from unittest import mock
from swiglu_mlx.cli import main, training

def stop(*_):
    if os.environ["MLX_RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)

assert main([*sys.argv[1:], "--adapter-path", "unbroken"]) == 0
with mock.patch.object(training.TrainUI, "report_train", stop):
    assert main([*sys.argv[1:], "--steps-per-report", "4"]) == 128 + signal.SIGTERM
training._from_each_rank(0)  # waits until rank 0 has saved
assert main([*sys.argv[1:], "--resume"]) == 0
"""


@pytest.fixture
def earlier_files(lora):
    """What an earlier run, with another config, left in the folder."""
    main([*lora, "--iters", "1", "--num-layers", "1", "--save-every", "1"])
    return files()


@pytest.fixture
def stateful(lora):
    """A run with moments, a schedule, accumulation and several epochs."""
    schedule = {"name": "cosine_decay", "arguments": [1e-2, 8], "warmup": 1, "warmup_init": 1e-3}
    configure(optimizer="adamw", optimizer_config={"adamw": {"bias_correction": True}})
    configure(lr_schedule=schedule, iters=9, batch_size=2, grad_accumulation_steps=2)
    return [*lora, *write_data(ROWS)]


def with_dropout():
    configure(lora_parameters={"rank": 2, "scale": 2.0, "dropout": 0.3})


def after_iteration(number, action, monkeypatch):
    """Call ``action`` once, from inside the model, when the display has passed this iteration."""
    shown, pending, block, train = [], [], llama.TransformerBlock.__call__, training.Trainer.train
    unarmed = [action]

    def start(*args):  # the model also runs before training, to be measured
        pending.extend(unarmed)
        unarmed.clear()
        train(*args)

    def call(*args, **kwargs):
        if len(shown) == number and pending:
            pending.pop()()
        return block(*args, **kwargs)

    monkeypatch.setattr(training.Trainer, "train", start)
    monkeypatch.setattr(training.TrainUI, "advance", lambda _: shown.append(1))
    monkeypatch.setattr(llama.TransformerBlock, "__call__", call)


def sending(*signals):
    return lambda: [signal.raise_signal(number) for number in signals]


@pytest.mark.parametrize(
    ("signals", "saved"),
    [([signal.SIGINT], 6), ([signal.SIGTERM], 6), ([signal.SIGHUP], 6), ([signal.SIGINT] * 2, 4)],
)
def test_a_stopped_run_resumes_to_the_same_weights(stateful, signals, saved, monkeypatch, capsys):
    with_dropout()
    main([*stateful, "--adapter-path", "unbroken"])
    after_iteration(4, sending(*signals), monkeypatch)
    assert main(stateful) == 128 + signals[0]
    assert f"Saved iteration {saved} to adapters. To go on, add --resume" in capsys.readouterr().out
    assert main([*stateful, "--resume"]) == 0
    assert_close(trained("adapters"), trained("unbroken"), 0)


@pytest.mark.filterwarnings("ignore:.*a trial raised")
def test_an_error_in_the_step_saves_the_last_update(stateful, monkeypatch):
    def run_out_of_memory(*_, **__):
        raise RuntimeError("out of memory")

    def break_the_model(*_):
        monkeypatch.setattr(llama.TransformerBlock, "__call__", run_out_of_memory)

    main([*stateful, "--iters", "4", "--adapter-path", "four"])
    monkeypatch.setattr(training.TrainUI, "report_train", break_the_model)
    with pytest.raises(SystemExit, match="out of memory"):
        main([*stateful, "--steps-per-report", "4"])
    assert_close(trained("adapters"), trained("four"), 0)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_finished_run_goes_on_for_more_iterations(stateful, kind):
    with_dropout()
    model = tiny_models.build()
    model.set_dtype(mx.bfloat16)
    save_model("half", model)
    configure(fine_tune_type=kind, save_every=2)
    command = [*stateful, "--model", "half"]
    main([*command, "--iters", "6", "--adapter-path", "unbroken"])
    main([*command, "--iters", "3"])  # which cuts its last window short
    main([*command, "--iters", "6", "--resume"])
    assert sorted(os.listdir("adapters")) == sorted(os.listdir("unbroken"))
    for name in ("adapters.safetensors", "0000002_adapters.safetensors"):
        assert_close(trained("adapters", name), trained("unbroken", name), 0)


def test_two_ranks_stop_together_and_resume(stateful):
    with_dropout()
    printed, _ = run_on_two_ranks("-c", STOP_AND_RESUME, *stateful)
    assert "Resuming after iteration 4" in printed
    assert_close(trained("adapters"), trained("unbroken"), 0)


def test_a_state_of_version_1_resumes(stateful, capsys):
    """The file is from these settings, with 4 iterations. It must never be written again."""
    configure(num_layers=1, lora_parameters={"rank": 2, "keys": ["self_attn.v_proj"]})
    main([*stateful, "--adapter-path", "unbroken"])
    Path("adapters").mkdir()
    shutil.copy(STATE_VERSION_1, "adapters/run_state.safetensors")
    main([*stateful, "--resume"])
    assert "Resuming after iteration 4" in capsys.readouterr().out
    assert_close(trained("adapters"), trained("unbroken"), 1e-3)


def test_resuming_refuses_another_run(lora):
    command = [*lora, *write_data(ROWS), "--resume"]
    with pytest.raises(SystemExit, match=r"there is no adapters/run_state\.safetensors"):
        main(command)
    assert not Path("adapters").exists()
    main(command[:-1])
    before = files()
    with pytest.raises(SystemExit, match=r"seed was 0 and is now 1; iters was 3 and may only grow"):
        main([*command, "--seed", "1", "--iters", "2"])
    write_data(ROWS[::-1])
    with pytest.raises(SystemExit, match="data_checksum was"):
        main(command)
    assert files() == before

    state = "adapters/run_state.safetensors"
    mx.save_safetensors(state, {"a": mx.ones(1)}, {"run": json.dumps({"version": 2})})
    with pytest.raises(SystemExit, match="version 1, received 2"):
        main(command)


def test_a_second_run_sets_the_files_of_the_first_aside(lora, earlier_files, monkeypatch, capsys):
    after_iteration(0, sending(signal.SIGINT), monkeypatch)
    assert main([*lora, *write_data(ROWS)]) == 130
    assert "earlier run are now in adapters/earlier-1" in capsys.readouterr().out
    second = files()
    assert "0000001_adapters.safetensors" in earlier_files.keys() - second.keys()
    main(lora)
    assert (files("adapters/earlier-1"), files("adapters/earlier-2")) == (earlier_files, second)


def test_a_folder_in_use_is_refused(lora, monkeypatch):
    def start_another():
        with pytest.raises(SystemExit, match="another run is using adapters"):
            main(lora)
        Path("refused").touch()

    after_iteration(0, start_another, monkeypatch)
    assert main(lora) == 0
    assert Path("refused").exists()


def test_a_folder_that_takes_no_files_is_refused_before_training(lora, capsys):
    with pytest.raises(SystemExit, match=r"cannot write to base\.yaml/below"):
        main([*lora, "--adapter-path", "base.yaml/below"])
    assert "train_loss" not in capsys.readouterr().out


def test_ctrl_c_before_the_first_update_saves_nothing(lora, earlier_files, monkeypatch):
    after_iteration(0, sending(signal.SIGINT), monkeypatch)  # during the first validation
    assert main(lora) == 130
    assert files() == earlier_files


@pytest.mark.parametrize(("iters", "cause"), [(1, "the trained weights"), (3, "iteration 2")])
def test_weights_that_are_not_finite_are_never_saved(lora, earlier_files, iters, cause):
    with pytest.raises(SystemExit, match=f"{cause} .* not finite"):
        main([*lora, "--learning-rate", "inf", "--iters", str(iters)])
    assert files() == earlier_files


def test_a_failed_write_spoils_no_file(lora, earlier_files, monkeypatch):
    def fill_the_disk(path, *_):
        Path(path).write_bytes(b"half a file")
        raise OSError("No space left on device")

    monkeypatch.setattr(mx, "save_safetensors", fill_the_disk)
    with pytest.raises(SystemExit, match="No space left"):
        main(lora)
    assert files() == earlier_files
    assert sorted(os.listdir("adapters")) == sorted(earlier_files)


def test_training_starts_from_a_file_that_it_sets_aside(lora):
    command = [*lora, *write_data([(4, 5)] * 4)]
    main([*command, "--iters", "2", "--adapter-path", "at-once"])
    main([*command, "--iters", "1"])
    main([*command, "--iters", "1", "--resume-adapter-file", "adapters/adapters.safetensors"])
    assert_close(trained("adapters"), trained("at-once"))


@pytest.mark.parametrize("change", ["--fine-tune-type lora", "--num-layers 1"])
def test_a_file_with_arrays_that_the_run_lacks_is_refused(lora, change):
    configure(iters=1, fine_tune_type="dora")
    main(lora)
    with pytest.raises(SystemExit, match="arrays that this run does not train"):
        main([*lora, "--resume-adapter-file", "adapters/adapters.safetensors", *change.split()])
