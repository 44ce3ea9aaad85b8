"""Whole runs on Llama-3-8B in 4 bits, estimated, against each peer at its best."""

from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.batches import PUBLIC_ROWS, padded_width
from benchmarks.contenders import CONTENDERS
from benchmarks.estimate.costs import CHIPS
from benchmarks.estimate.steps import Job, estimate

from . import GIB, in_workers, markdown, number

MAC_64_GB, MAC_16_GB = 48, 10.67  # the GiB that each recommends using
# How many tokens start every row. benchmarks/data/README.md says what they are.
TEMPLATE, WIKISQL_START, AIRLINE_POLICY = 24, 30, 1346

llama = partial(Job, "Llama-3-8B", bits=4, batch=4)
job = partial(llama, memory_limit=MAC_64_GB)
JOBS = {
    "WikiSQL, masked, 4 epochs": job(data="wikisql", shared=WIKISQL_START, epochs=4),
    "GSM8K, 8 blocks, batch 1, 3 epochs": job(
        data="gsm8k", shared=TEMPLATE, masked=False, blocks=8, batch=1, epochs=3
    ),
    "airline, masked": job(data="airline", shared=AIRLINE_POLICY),
    "airline, accumulating 4 batches": job(data="airline", shared=AIRLINE_POLICY, accumulate=4),
    "GRPO, batch 8": job(prompt=400, tokens=599, batch=8),
    "AlpacaEval, masked, 3 epochs, 16 GB": job(
        data="alpaca_eval", shared=TEMPLATE, epochs=3, memory_limit=MAC_16_GB
    ),
}
NOTHING_TO_SAVE = {"AlpacaEval, all 32 blocks": job(data="alpaca_eval", masked=False, blocks=32)}


class Run(NamedTuple):
    flops: float
    minutes: dict[str, float]  # by chip
    peak: float  # GiB


def our_run(job: Job) -> Run:
    return _run(job, "ours")


def _run(job: Job, who: str, times: int = 1) -> Run:
    cost = estimate(job, who)
    minutes = {name: times * cost.seconds(chip) / 60 for name, chip in CHIPS.items()}
    return Run(times * cost.total.flops, minutes, cost.peak / GIB)


def peer_run(job: Job, who: str) -> Run | None:
    """The peer's run, checkpointed only if it must be. None if even that does not fit.

    A peer repeats the same work in each epoch, so one is estimated.
    """
    longest = max(length for _, length in job.rows())
    for checkpoint in (False, True):
        epoch = replace(job, checkpoint=checkpoint, epochs=1, memory_limit=None)
        widest = replace(epoch, data=None, prompt=0, tokens=padded_width(longest - 1) - 1)
        if not job.memory_limit or estimate(widest, who).peak <= job.memory_limit * GIB:
            return _run(epoch, who, job.epochs)
    return None


def settings(job: Job) -> list[Job]:
    """How a peer may batch the job: as it is, at batch 1, or with its rows sorted by length."""
    job = replace(job, accumulate=1)  # which saves a peer nothing
    return [job, replace(job, batch=1), replace(job, sort=job.batch > 1)]


def least(runs: list[Run | None]) -> Run:
    """The best of each figure, from whichever setting gives it."""
    fitting = [run for run in runs if run]
    minutes = {chip: min(run.minutes[chip] for run in fitting) for chip in CHIPS}
    return Run(min(run.flops for run in fitting), minutes, min(run.peak for run in fitting))


def jobs() -> str:
    every_job = JOBS | NOTHING_TO_SAVE
    peers = [who for who in CONTENDERS if who != "ours"]
    calls = [(s, who) for job in every_job.values() for s in settings(job) for who in peers]
    theirs = in_workers(peer_run, calls)
    ours = in_workers(our_run, [(job,) for job in every_job.values()])

    rows, gains = [], []
    for name, job in every_job.items():
        own, default = ours[job,], theirs[settings(job)[0], "mlx-lm"]
        best = {who: least([theirs[s, who] for s in settings(job)]) for who in peers}
        gain = {"FLOPs": best["mlx-lm"].flops / own.flops}
        gain |= {chip: best["mlx-lm"].minutes[chip] / own.minutes[chip] for chip in CHIPS}
        row = {"job": name, "our TFLOP": number(own.flops / 1e12), **_gain_columns(gain)}
        for chip in CHIPS:
            row[f"our minutes, {chip}"] = number(own.minutes[chip])
        row["FLOPs: its defaults ÷ ours"] = f"{default.flops / own.flops:.2f}" if default else "-"
        if "unsloth" in best:
            row["FLOPs: Unsloth ÷ ours"] = f"{best['unsloth'].flops / own.flops:.2f}"
        rows.append(row | {"our peak (GiB)": number(own.peak)})
        gains.append(gain)
    mean = {key: geometric_mean(gain[key] for gain in gains[: len(JOBS)]) for key in gains[0]}
    rows.insert(len(JOBS), {"job": "**geometric mean of these**", **_gain_columns(mean)})
    return markdown(rows)


def _gain_columns(gain: dict[str, float]) -> dict[str, str]:
    titles = {"FLOPs": "FLOPs"} | {chip: f"{chip} time" for chip in CHIPS}
    return {f"{titles[key]}: mlx-lm ÷ ours": f"**{ratio:.2f}**" for key, ratio in gain.items()}


def padding() -> str:
    """Nothing is shared or remembered, and every token counts, so only padding differs."""
    cases = {data: llama(data=data, masked=False) for data in PUBLIC_ROWS}
    theirs = in_workers(peer_run, [(replace(job, batch=1), "mlx-lm") for job in cases.values()])
    ours = in_workers(our_run, [(job,) for job in cases.values()])
    pairs = list(zip(cases, ours.values(), theirs.values(), strict=True))
    rows = [{"ours ÷ mlx-lm": "FLOPs"} | {d: f"{a.flops / b.flops:.3f}" for d, a, b in pairs}]
    for chip in CHIPS:
        ratios = {data: f"{a.minutes[chip] / b.minutes[chip]:.3f}" for data, a, b in pairs}
        rows.append({"ours ÷ mlx-lm": f"time on an {chip}"} | ratios)
    return markdown(rows)
