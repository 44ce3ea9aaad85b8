"""Estimates for Metal. Their timings mean nothing, so they may run beside other work."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from itertools import product

import pytest

from benchmarks.contenders import PEERS
from benchmarks.estimate.steps import Job, estimate, estimate_check, prepare_process
from swiglu_mlx.cli import check_layer

TUNED_ON = ["Qwen3-0.6B", "Llama-3.2-1B", "Llama-3-8B"]
OTHERS = ["Qwen2.5-1.5B", "Llama-3.2-3B", "Phi-3-mini", "Mistral-7B"]
QUICK_MODEL = "Llama-3.2-1B"
SETTINGS = {
    "bfloat16": {},
    "4-bit": {"bits": 4},
    "float16": {"dtype": "float16"},
    "4-bit, float16 scales": {"dtype": "float16", "bits": 4},
    "bfloat16, dropout 0.05": {"dropout": 0.05},
    "bfloat16, checkpointed": {"checkpoint": True},
    "4-bit, checkpointed": {"bits": 4, "checkpoint": True},
    "bfloat16, full fine-tuning": {"full_tuning": True},
}
BOTH = ["mlx-lm", "ours"]


@pytest.fixture(scope="module")
def worker():
    """A process of its own, which alone takes the device for Metal."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as pool:
        yield pool


@pytest.fixture
def record_estimate(record, benchmark, worker):
    def record_estimate(fn, args, table, row, who, **facts):
        costs = []

        def run():
            costs.append(worker.submit(fn, *args).result())

        record(run, table, row, who, warm_up=False, rounds=1, **facts)
        benchmark.extra_info.update(asdict(costs[0].total), peak=costs[0].peak)

    return record_estimate


def cell(table, row, job, who, quick=False):
    name = "-".join(map(str, [table, *row.values(), who])).replace(",", "").replace(" ", "_")
    marks = [] if quick and job.model == QUICK_MODEL else [pytest.mark.slow]
    return pytest.param(table, row, job, who, marks=marks, id=name)


def model_cells(table, models, settings, quick=False, **options):
    for setting, model, who in product(settings, models, BOTH):
        job = Job(model, **SETTINGS[setting], **options)
        yield cell(table, {"setting": setting, "model": model}, job, who, quick)


def public_data_cells():
    for data, batch in product(["gsm8k", "alpaca_eval", "wikisql"], [4, 8]):
        for model, who in product(["Llama-3.2-1B", "Mistral-7B"], BOTH):
            row = {"data": data, "batch": batch, "model": model}
            yield cell("public data", row, Job(model, batch, data=data, bits=4), who)


def contender_cells():
    jobs = {
        "4 x 2048 tokens": Job(QUICK_MODEL, batch=4, bits=4),
        "gsm8k, batch 4": Job(QUICK_MODEL, batch=4, bits=4, data="gsm8k"),
    }
    for work, job in jobs.items():
        for who in ["mlx-lm", "mlps", "projections", "head", "ours"]:
            yield cell("parts", {"work": work}, job, who, quick=not job.data)
        for checkpoint, who in product([False, True], [*PEERS, "ours"]):
            if not (checkpoint and job.data):
                row = {"work": work + ", checkpointed" * checkpoint}
                yield cell("peers", row, replace(job, checkpoint=checkpoint), who)


STEP_CELLS = [
    *model_cells("one row", TUNED_ON + OTHERS, list(SETTINGS)[:6], quick=True),
    *model_cells("other tuning", ["Qwen3-0.6B", "Llama-3.2-3B"], ["bfloat16, full fine-tuning"]),
    *model_cells("other tuning", ["OLMoE-1B-7B"], ["bfloat16, full fine-tuning", "bfloat16"]),
    *model_cells("other tuning", ["OLMoE-1B-7B", "Qwen3-30B-A3B"], ["4-bit"]),
    *model_cells("four rows", TUNED_ON + OTHERS, ["4-bit", "4-bit, checkpointed"], batch=4),
    *contender_cells(),
]


@pytest.mark.parametrize(("table", "row", "job", "who"), STEP_CELLS)
def test_step(record_estimate, table, row, job, who):
    record_estimate(estimate, (job, who), table, row, who)


@pytest.mark.parametrize(("table", "row", "job", "who"), list(public_data_cells()))
def test_public_data(record_estimate, table, row, job, who):
    record_estimate(estimate, (job, who), table, row, who)


FIT_LENGTHS = {
    ("Llama-3.2-1B", "bfloat16"): [512, 2048, 8192],
    ("Llama-3-8B", "4-bit"): [256, 512, 1024, 2048, 4096, 8192],  # these are plotted
    ("Qwen3-32B", "4-bit"): [512, 2048, 8192],
}
# The contender, the batch, and whether it is checkpointed.
FIT_MODES = {
    "mlx-lm": ("mlx-lm", 4, False),
    "mlx-lm, batch 1": ("mlx-lm", 1, False),
    "mlx-lm, batch 1, checkpointed": ("mlx-lm", 1, True),
    "ours": ("ours", 4, False),
    "ours, batch 1": ("ours", 1, False),
    "recompute": ("recompute", 4, False),
    "ours, checkpointed": ("ours", 4, True),
}


def fit_cells():
    for (model, weights), lengths in FIT_LENGTHS.items():
        for tokens, (mode, (_, batch, checkpoint)) in product(lengths, FIT_MODES.items()):
            job = Job(model, batch, tokens, checkpoint=checkpoint, **SETTINGS[weights])
            yield cell("fit", {"model": f"{model}, {weights}", "tokens per row": tokens}, job, mode)


@pytest.mark.parametrize(("table", "row", "job", "mode"), list(fit_cells()))
def test_fit(record_estimate, table, row, job, mode):
    who = FIT_MODES[mode][0]
    record_estimate(estimate, (job, who), table, row, mode, resident=job.resident_bytes())


@pytest.mark.parametrize("who", check_layer.LAYERS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_stack(record_estimate, dtype, who):
    record_estimate(estimate_check, (who, dtype), "estimated check", {"dtype": dtype}, who)
