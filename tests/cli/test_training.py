"""The loop of ``swiglu-mlx lora``: every row is used, and every token weighs the same."""

import math
import re

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

from swiglu_mlx.cli import main, training
from tests.cli.runs import WITHOUT_TORCH, configure, save_model, trained, write_data, write_records
from tests.support import tiny_models
from tests.support.compare import assert_close
from tests.support.ranks import run_on_two_ranks

CUT_OFF = (300, 5)  # with SHORT, nothing in this row counts
SHORT = ["--max-seq-length", "257"]


def losses(printed):
    return [float(loss) for loss in re.findall(r"(?<![\d.])\d\.\d{3}\b", printed)]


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


def test_the_last_window_is_an_update_even_if_it_is_short(lora):
    command = [*lora, *write_data([(4, 5)]), "--batch-size", "1"]
    main([*command, "--iters", "2", "--adapter-path", "two-updates"])
    main([*command, "--iters", "7", "--grad-accumulation-steps", "4"])
    assert_close(trained("adapters"), trained("two-updates"), 1e-4)


def test_rows_that_do_not_fill_a_batch_are_trained_on_validated_and_tested(lora, capsys):
    texts = ["abcdefg"[n] * (n + 2) for n in range(7)]
    records = [{"text": text} for text in texts]
    data = write_records(train=records, valid=records, test=records)
    configure(iters=2, learning_rate=0)
    main([*lora, *data, "--test"])
    model, tokenizer = mlx_lm.load("model")
    rows = [mx.array([tokenizer.encode(f"{text}<end>")]) for text in texts]
    each = [nn.losses.cross_entropy(model(row[:, :-1]), row[:, 1:]) for row in rows]
    expected = mx.concatenate(each, axis=1).mean().item()
    assert losses(capsys.readouterr().out)[:4] == pytest.approx([expected] * 4, abs=1e-3)


def test_validation_uses_the_same_rows_each_time(lora, capsys):
    rows = [(n, 21 - n) for n in range(1, 20)]
    configure(learning_rate=0, batch_size=1, val_batches=2, steps_per_eval=1)
    main([*lora, *write_data(rows, valid=rows)])
    first, second, third, _ = losses(capsys.readouterr().out)
    assert first == second == third


def test_validating_changes_nothing(lora):
    rows = [(3, 4), (5, 9), (2, 6)]
    configure(iters=7, batch_size=1, lora_parameters={"rank": 4, "scale": 2.0, "dropout": 0.3})
    main([*lora, *write_data(rows), "--adapter-path", "never"])
    main([*lora, *write_data(rows, valid=rows), "--steps-per-eval", "2"])
    assert_close(trained("adapters"), trained("never"), 0)


def test_two_ranks_that_group_differently_give_the_update_of_one(lora, capsys):
    # The ranks take alternate rows. In the first batch only rank 0 splits its rows into groups,
    # in the second nothing counts for rank 1, and in the third it has no row.
    rows = [(4, 200), (4, 5), (4, 9), (4, 7), (4, 30), CUT_OFF, (9, 3), CUT_OFF, (5, 5)]
    command = [*lora, *write_data(rows, valid=rows), *SHORT, "--steps-per-report", "1"]
    main([*command, "--adapter-path", "alone"])
    alone = capsys.readouterr().out

    first, second = run_on_two_ranks("-c", WITHOUT_TORCH, *command)
    assert "Peak memory" in first
    assert not second.strip()
    assert_close(trained("adapters"), trained("alone"), 1e-4)
    assert len(losses(alone)) == 3 + 2
    assert losses(first) == pytest.approx(losses(alone), abs=2e-3)


def test_a_batch_in_which_nothing_counts_changes_nothing(lora, capsys):
    configure(optimizer="adamw", batch_size=1, steps_per_report=1)  # it has momentum and decay
    main([*lora, *write_data([(4, 5)]), "--iters", "2", "--adapter-path", "without"])
    main([*lora, *write_data([(4, 5), CUT_OFF]), *SHORT, "--iters", "4"])
    assert_close(trained("adapters"), trained("without"))
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


@pytest.mark.default_dispatch
def test_half_precision_experts_train_and_validate(lora, capsys):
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
    save_model("experts", model, **experts)
    assert main([*lora, "--model", "experts", "--iters", "1", "--test"]) == 0
    loss = float(re.search(r"Test loss (\S+),", capsys.readouterr().out)[1])
    assert loss == pytest.approx(math.log(tiny_models.VOCABULARY), rel=0.1)
