"""``swiglu-mlx lora`` beside mlx-lm's own command: its flags, its results and its errors."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm import fuse
from mlx_lm import lora as stock
from mlx_lm.models import llama
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback

from swiglu_mlx.cli import main, training
from swiglu_mlx.cli.measure import relative_error
from tests.cli.runs import configure, trained, write_data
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
    assert main([*lora, *extra]) == 0
    plain = [flag for flag in extra if flag != "--grad-checkpoint"]
    run_stock(stock, monkeypatch, *lora[1:], *plain, "--adapter-path", "stock")
    assert_close(trained("adapters"), trained("stock"), 1e-4)


@pytest.mark.usefixtures("stock_without_padding_targets")
def test_uneven_rows_give_the_reports_and_files_of_stock(lora, monkeypatch, capsys):
    rows = [(3 + 7 * n % 20, 2 + 37 * n % 110) for n in range(8)]
    flags = "--batch-size 2 --iters 6 --steps-per-report 1 --steps-per-eval 3 --val-batches 2"
    command = [*lora, *write_data(rows, valid=rows, test=rows), *flags.split(), "--test"]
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
    assert files == stock_files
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
def test_the_mode_comes_from_flags_or_config(
    lora, extra, config, recompute, checkpoint, monkeypatch
):
    given = {}

    def spy(original, model, **options):
        given.update(options)
        assert "lora_a" in model.layers[0].self_attn.q_proj
        return original(model, **options)

    for name in ("patch", "lm_value_and_grad"):
        monkeypatch.setattr(training, name, partial(spy, getattr(training, name)))
    configure(**config)
    main([*lora, *extra, *write_data([(2, 2)] * 4), "--iters", "1"])
    assert given == {"recompute": recompute, "checkpoint": checkpoint}


def test_it_ends_with_the_peak_the_speed_and_the_share_skipped(lora, capsys):
    # Of 2 x 128 positions, the row whose completion is cut off needs none, and the other 32.
    # The head needs 7, which the step rounds up.
    data = write_data([(200, 5), (25, 7)])
    main([*lora, *data, "--batch-size", "2", "--max-seq-length", "129"])
    peak, speed, skipped = capsys.readouterr().out.splitlines()[-3:]
    assert re.fullmatch(r"Peak memory: [\d,]+ MiB", peak)
    assert re.fullmatch(r"Speed: [\d,.]+ counted tokens per second", speed)
    assert re.fullmatch(
        r"Positions skipped: 88% in the blocks, 9[4-7]% in the output head", skipped
    )


def test_testing_alone_patches_the_model_and_gives_the_same_loss(lora, capsys):
    printed = []
    for command in (lora, lora[:-1]):
        main([*command, "--test"])
        printed.append(capsys.readouterr().out)
        assert len(re.findall(r"patched +2 +model.layers.\*.mlp\b", printed[-1])) == 1
    after_training, alone = (re.search("Test loss .*", text)[0] for text in printed)
    assert after_training == alone


def test_adapters_load_generate_and_fuse_in_stock_mlx_lm(lora, folders, monkeypatch):
    main([*lora, "--grad-checkpoint"])
    base = str(folders[0])
    run_stock(fuse, monkeypatch, "--model", base, "--save-path", "fused")
    model, tokenizer = mlx_lm.load(base, adapter_path="adapters")
    assert len(list(mlx_lm.stream_generate(model, tokenizer, "1 and", max_tokens=3))) == 3
    ids = mx.array([tokenizer.encode("1 and")])
    assert_close(mlx_lm.load("fused")[0](ids), model(ids), 1e-4)
    assert relative_error(mlx_lm.load(base)[0](ids), model(ids)) > 1e-2


def test_mlx_lm_is_left_as_it_was_even_after_an_error(lora):
    def snapshot():
        return sys.argv, [dict(vars(space)) for space in (stock, trainer, llama.TransformerBlock)]

    before = snapshot()
    main([*lora, "--grad-checkpoint", "--iters", "1"])
    with pytest.raises(SystemExit):
        main([*lora, "--grad-checkpoint", "--batch-size", "99"])
    assert snapshot() == before


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model /no/such/model", "load the model '/no/such/model' .* Give a folder"),
        ("--data no-data", "load the data 'no-data' .* Give a folder"),
        ("--data not-json", "load the data 'not-json' .*JSONDecodeError"),
        ("--data wrong-key", "load the data 'wrong-key' .*Unsupported data format"),
        ("--data bad-row", "batch of the training data .*'text'"),
        ("--batch-size 99", "batch_size=99"),
        ("-c no-config.yaml", "no-config.yaml"),
        ("-c often.yaml", "true or false, received 'often'"),
        ("-c date.yaml", "date is not JSON serializable"),
        ("--resume-adapter-file no-file.safetensors", "no-file.safetensors"),
        ("--adapter-path base.yaml/below", "base.yaml/below"),
        ("--grad-accumulation-steps 0", "grad_accumulation_steps to be at least 1, received 0"),
    ],
)
def test_bad_input_gets_one_line(lora, flags, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)  # so that no name is looked up on the hub
    text = json.dumps({"text": "a"}) + "\n"
    contents = {"not-json": "a,b", "wrong-key": '{"txt": "a"}', "bad-row": 3 * text + "{}"}
    for name, content in contents.items():
        Path(name).mkdir()
        Path(name, "train.jsonl").write_text(content)
    Path("often.yaml").write_text("recompute: often")
    Path("date.yaml").write_text("{num_layers: 1, started: 2020-01-01}")
    with pytest.raises(SystemExit, match=rf"\Aswiglu-mlx: .*{expected}.*\Z"):
        main([*lora, *flags.split()])


def test_help_describes_our_command_and_lists_the_flags_of_mlx_lm(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["lora", "--help"])
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("usage: swiglu-mlx lora", "in less memory", "--recompute", "--mask-prompt"):
        assert words in printed
