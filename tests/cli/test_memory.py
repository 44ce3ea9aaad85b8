"""``swiglu-mlx lora`` within its memory limit."""

import gc
import re
import string

import mlx.core as mx
import pytest

from swiglu_mlx import device
from swiglu_mlx.cli import main, memory
from swiglu_mlx.cli.training import Trainer
from swiglu_mlx.step.planning.memory import Footprint
from swiglu_mlx.step.probes import Probes
from tests.cli.runs import save_model, trained, write_data, write_records
from tests.support import tiny_models
from tests.support.compare import assert_close

MIB, GIB = 2**20, 2**30


@pytest.fixture
def measured(monkeypatch, lora, measure=Probes._measure):
    monkeypatch.setattr(Probes, "_measure", measure)


def limit_with_room(mib):
    gc.collect()
    limit = mx.get_active_memory() + mib * MIB
    return limit, ["--memory-limit", str(limit / GIB)]


@pytest.fixture
def one_long_row(lora, measured):
    sizes = {"num_hidden_layers": 4, "intermediate_size": 512}
    save_model("deep", tiny_models.build(**sizes), **sizes)
    flags = "--model deep --num-layers 4 --iters 1 --batch-size 2"
    return [*lora, *flags.split(), *write_data([(60, 68), (10, 10)])]


def test_a_tight_limit_is_kept_and_changes_no_weight(one_long_row, capsys):
    main([*one_long_row, "--adapter-path", "roomy", "--no-recompute"])
    assert "memory: the limit" not in capsys.readouterr().out
    limit, flags = limit_with_room(5.5)
    main([*one_long_row, *flags])
    printed = capsys.readouterr().out
    assert re.search(r"[1-4] of 4 blocks checkpointed, .*\n  the 1 rows .* full speed", printed)
    predicted = float(re.search(r"of 128 tokens, is predicted to peak at (\S+) GiB", printed)[1])
    assert 0.7 * predicted * GIB < mx.get_peak_memory() <= limit
    assert_close(trained("adapters"), trained("roomy"), 1e-4)


def test_a_run_resumes_under_another_limit(lora, capsys):
    main([*lora, "--iters", "1", "--memory-limit", "1"])
    assert main([*lora, "--iters", "2", "--memory-limit", "2", "--resume"]) == 0
    assert capsys.readouterr().out.count("no row needs a block checkpointed") == 2


@pytest.mark.parametrize("flag", ["--max-seq-length", "--num-layers"])
def test_a_run_that_cannot_fit_names_flags_with_which_it_does(lora, monkeypatch, flag):
    # Real peaks on a CPU vary by more than this tiny model leaves between the two remedies.
    monkeypatch.setattr(Probes, "_measure", lambda *args: Footprint(*[8000 * args[3]] * 2))
    save_model("wide", tiny_models.build(intermediate_size=1024), intermediate_size=1024)
    flags = "--model wide --fine-tune-type full --optimizer adam --iters 1"
    command = [*lora, *flags.split(), *write_data([(1, 100)]), *limit_with_room(4.8)[1]]
    with pytest.raises(SystemExit, match="rows of 101 tokens do not fit") as stopped:
        main(command)
    value = re.search(rf"{flag} (\d+)", str(stopped.value))[1]
    del stopped
    gc.collect()
    assert main([*command, flag, value]) == 0


@pytest.mark.parametrize("gib", [0.25, 400])
def test_the_cache_is_bounded_and_counted_in_the_peak(lora, gib, monkeypatch, capsys):
    """After each update, arrays of many sizes are freed, which an unbounded cache would keep."""
    monkeypatch.setattr(memory, "MAX_CACHE", 8 * MIB)
    cached, advance = [], Trainer._advance

    def litter(*args):
        for kib in range(512, 1024, 16):
            mx.eval(mx.zeros(kib * 1024, mx.uint8))
        mx.synchronize()
        cached.append(mx.get_cache_memory())
        advance(*args)

    monkeypatch.setattr(Trainer, "_advance", litter)
    usual = mx.set_cache_limit(GIB)
    main([*lora, "--iters", "1", "--memory-limit", str(gib)])
    assert mx.set_cache_limit(usual) == GIB
    most = min(8 * MIB, gib * GIB / 100) if device.is_cpu() else 9 * MIB
    assert most / 2 < max(cached) <= most
    shown = int(re.search(r"Peak memory: (\d+)", capsys.readouterr().out)[1])
    assert shown >= round((mx.get_peak_memory() + cached[-1]) / MIB)


@pytest.mark.parametrize(
    ("start", "iters", "remembers"), [(0, 4, False), (0, 6, True), (300, 4, True)]
)
def test_training_remembers_only_where_something_recurs(lora, start, iters, remembers, capsys):
    texts = [start * "a" + string.ascii_letters[n : n + 30] for n in range(4)]
    data = write_records(train=[{"text": text} for text in texts])
    main([*lora, *data, "--num-layers", "1", "--batch-size", "1", "--iters", str(iters)])
    saved = re.search("Work saved: .*", capsys.readouterr().out)[0]
    assert bool(re.search(r"\d+% on remembered frozen blocks", saved)) == remembers
