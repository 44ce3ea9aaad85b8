"""``swiglu-mlx lora`` beside mlx-lm's own command: its flags, its results and its errors."""

import re
import shlex
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm import lora as stock
from mlx_lm.models import llama
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback

from swiglu_mlx.cli import main, options
from swiglu_mlx.cli.measure import relative_error
from tests.cli.runs import configure, save_model, trained, write_data
from tests.support import tiny_models
from tests.support.compare import assert_close

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:A patched")


def run_stock(command, monkeypatch, *flags):
    monkeypatch.setattr("sys.argv", ["mlx_lm", *flags])
    command.main()


@pytest.fixture
def stock_without_padding_targets(monkeypatch):
    def batches(**options):
        for ids, lengths in trainer.iterate_batches(**options):
            yield ids, lengths - mx.array([0, 1])

    for name in ("train", "evaluate"):
        monkeypatch.setattr(stock, name, partial(getattr(stock, name), iterate_batches=batches))


class Recorder(TrainingCallback):
    def __init__(self):
        self.reports = []
        self.on_train_loss_report = self.on_val_loss_report = self.reports.append


@pytest.mark.usefixtures("stock_without_padding_targets")
@pytest.mark.parametrize(
    "extra", [[], ["--grad-checkpoint"], ["--fine-tune-type", "dora"], ["--fine-tune-type", "full"]]
)
def test_training_with_dropout_follows_stock_without_checkpointing(lora, extra, monkeypatch):
    configure(lora_parameters={"rank": 4, "scale": 2.0, "dropout": 0.3})
    lora = [*lora, *write_data([(3 + n, 28 - n) for n in range(8)])]  # so that batches run whole
    assert main([*lora, *extra]) == 0
    plain = [flag for flag in extra if flag != "--grad-checkpoint"]
    run_stock(stock, monkeypatch, *lora[1:], *plain, "--adapter-path", "stock")
    assert_close(trained("adapters"), trained("stock"), 1e-4)


@pytest.mark.usefixtures("stock_without_padding_targets")
def test_uneven_rows_give_the_reports_and_files_of_stock(lora, monkeypatch, capsys):
    rows = [(3 + 7 * n % 20, 2 + 37 * n % 110) for n in range(12)]
    flags = "--batch-size 2 --iters 6 --steps-per-report 1 --steps-per-eval 3"
    command = [*lora, *write_data(rows, valid=rows[:4], test=rows[4:8]), *flags.split(), "--test"]
    configure(save_every=4, optimizer="adam", learning_rate=1e-3)
    recorders = ours, theirs = Recorder(), Recorder()
    unused = iter(recorders)
    monkeypatch.setattr(stock, "get_reporting_callbacks", lambda *_, **__: next(unused))

    main(command)
    run_stock(stock, monkeypatch, *command[1:], "--adapter-path", "stock")

    assert len(ours.reports) == 6 + 3
    for found, expected in zip(ours.reports, theirs.reports, strict=True):
        assert found.keys() == expected.keys()
        for key in found.keys() & {"iteration", "train_loss", "val_loss", "trained_tokens"}:
            assert found[key] == pytest.approx(expected[key], rel=1e-4)
    found, expected = re.findall(r"Test loss (\d\.\d+)", capsys.readouterr().out)
    assert float(found) == pytest.approx(float(expected), abs=2e-3)
    files, stock_files = ({p.name for p in Path(f).iterdir()} for f in ("adapters", "stock"))
    assert files == {*stock_files, "run_state.safetensors"}
    assert "0000004_adapters.safetensors" in files


@pytest.mark.parametrize(
    ("extra", "config", "recompute", "checkpoint"),
    [
        ([], {}, False, False),
        (["--recompute"], {}, True, False),
        (["--grad-checkpoint"], {}, True, True),
        ([], {"recompute": True}, True, False),
        ([], {"grad_checkpoint": True}, True, True),
        (["--grad-checkpoint"], {"recompute": False}, False, True),
        (["--no-recompute"], {"recompute": True}, False, False),
    ],
)
def test_the_mode_comes_from_flags_or_config(lora, extra, config, recompute, checkpoint):
    configure(**config)
    parsed = options.parse([*lora[1:], *extra])
    assert (bool(parsed.recompute), parsed.grad_checkpoint) == (recompute, checkpoint)


def test_it_reports_the_peak_the_speed_and_the_share_skipped(lora, capsys):
    # Of 2 x 128 positions, the row whose completion is cut off needs none, and the other 32.
    # The head needs 7, which the step rounds up.
    data = write_data([(200, 5), (25, 7)])
    main([*lora, *data, "--batch-size", "2", "--max-seq-length", "129"])
    assert re.search(
        r"Peak memory: [\d,]+ MiB\nSpeed: [\d,.]+ counted tokens per second\n"
        r"Positions skipped: (8[89]|9\d)% in the blocks, 9[4-7]% in the output head\n",
        capsys.readouterr().out,
    )


def test_testing_alone_patches_the_model_and_gives_the_same_loss(lora, capsys):
    printed = []
    for command in (lora, lora[:-1]):
        main([*command, "--test"])
        printed.append(capsys.readouterr().out)
        assert len(re.findall(r"patched +2 +model.layers.\*.mlp\b", printed[-1])) == 1
    after_training, alone = (re.search("Test loss .*", text)[0] for text in printed)
    assert after_training == alone


@pytest.mark.parametrize("bits", [None, 4])
def test_the_last_lines_generate_and_fuse_in_stock_mlx_lm(lora, bits, monkeypatch, capsys):
    save_model("a model", tiny_models.build(), bits)
    main([*lora, "--model", "a model", "--grad-checkpoint"])
    commands = re.findall(r"^  mlx_lm\.(\w+) (.*)", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, _ in commands] == ["generate", "fuse"]
    for name, flags in commands:
        run_stock(import_module(f"mlx_lm.{name}"), monkeypatch, *shlex.split(flags))
    assert "Generation: " in capsys.readouterr().out
    model, tokenizer = mlx_lm.load("a model", adapter_path="adapters")
    ids = mx.array([tokenizer.encode("1 and")])
    assert_close(mlx_lm.load("fused_model")[0](ids), model(ids), 1e-4)
    assert relative_error(mlx_lm.load("a model")[0](ids), model(ids)) > 1e-2


@pytest.mark.parametrize(
    ("bits", "kind", "expected"),
    [
        *[(bits, "dora", f"cannot load DoRA adapters for {bits}-bit") for bits in (3, 5, 6)],
        (4, "full", "quantized weights cannot be tuned in full"),
    ],
)
def test_what_a_quantized_model_cannot_take_is_refused(lora, bits, kind, expected):
    save_model("small", tiny_models.build(), bits)
    with pytest.raises(SystemExit, match=expected):
        main([*lora, "--model", "small", "--fine-tune-type", kind])


def test_mlx_lm_is_left_as_it_was_even_after_an_error(lora):
    def snapshot():
        return sys.argv, [dict(vars(space)) for space in (stock, trainer, llama.TransformerBlock)]

    before = snapshot()
    main([*lora, "--grad-checkpoint", "--iters", "1"])
    with pytest.raises(SystemExit):
        main([*lora, "--grad-checkpoint", "--learning-rate", "inf"])
    assert snapshot() == before


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model /no/such/model", "load the model '/no/such/model' .* Give a folder"),
        ("--data no-data", "there is no folder 'no-data'"),
        ("--data base.yaml", "a folder with train.jsonl, received the file base.yaml"),
        ("--data .", "has no train.jsonl"),
        ("-c no-config.yaml", "no-config.yaml"),
        ("--num-layers 3", "num_layers from 1 to 2, or -1 for all, received 3"),
        ("--resume-adapter-file no-file.safetensors", "no-file.safetensors"),
        ("--grad-accumulation-steps 0", "grad_accumulation_steps .* at least 1, received 0"),
        ("--learning-rate -1", "learning_rate to be a number of at least 0"),
        ("--seed -1", "seed to be a whole number of at least 0"),
        ("--test --test-batches 0", "test_batches of at least 1"),
        ("--memory-limit 0", "memory_limit to be a positive number of GiB, received 0"),
        ("--memory-limit 8 --no-recompute", "could not be kept"),
        ("--memory-limit 1e-5", "do not fit in the memory limit .* a smaller or quantized model"),
        ("--optimizer adafactor --learning-rate 1", "--learning-rate would be ignored"),
    ],
)
def test_a_bad_flag_gets_one_line(lora, flags, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)  # so that no name is looked up on the hub
    with pytest.raises(SystemExit, match=rf"\Aswiglu-mlx: .*{expected}.*\Z"):
        main([*lora, *flags.split()])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("recompute: often", "true or false, received 'often'"),
        ("project_name: 2020-01-01", "date is not JSON serializable"),
        ("lora_layers: 2", r"unknown keys \['lora_layers'\]"),
        ("lora_parameters: {alpha: 8}", r"lora_parameters .* unknown keys \['alpha'\]"),
        ("lora_parameters: {keys: [mlp.up_proj, q_proj]}", r"\['q_proj'\] match no module"),
        ("hf_dataset: [{path: a, split: b}]", r"hf_dataset .* unknown keys \['split'\]"),
        ("lora_parameters: {scale: '2'}", "scale to be a number .* received '2'"),
        ("lora_parameters: {rank: 4.0}", "rank to be a whole number"),
        ("lora_parameters: {keys: mlp.up_proj}", "keys to be a list"),
        ("\tseed: 1", "read base.yaml .* line 3"),
        ("hf_dataset: {path: a}", "--data would be ignored"),
        ("lr_schedule: {name: step_decay}", "--learning-rate would be ignored"),
        ("optimizer_config: {sgd: {betas: 1}}", "build the optimizer 'sgd' .*betas"),
    ],
)
def test_a_bad_config_gets_one_line(lora, line, expected):
    Path("base.yaml").write_text(f"num_layers: 1\noptimizer: sgd\n{line}")
    with pytest.raises(SystemExit, match=rf"\Aswiglu-mlx: .*{expected}.*\Z"):
        main([*lora, "--learning-rate", "0.1"])


def test_a_flag_that_a_later_mlx_lm_adds_is_refused(lora, monkeypatch):
    def with_clipping(build=stock.build_parser):
        parser = build()
        parser.add_argument("--grad-clip", type=float, default=0.0)
        return parser

    monkeypatch.setattr(stock, "build_parser", with_clipping)
    assert options.parse(lora[1:]).train
    with pytest.raises(SystemExit, match="--grad-clip is not supported"):
        main([*lora, "--grad-clip", "1"])


def test_help_describes_our_command_and_lists_the_flags_of_mlx_lm(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["lora", "--help"])
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("usage: swiglu-mlx lora", "in less memory", "--recompute", "--mask-prompt"):
        assert words in printed
