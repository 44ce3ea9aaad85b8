"""The estimated peak of one step, with the weights and Adam's moments."""

from dataclasses import replace
from itertools import product

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.contenders import CONTENDERS
from benchmarks.estimate.costs import CHIPS, Cost
from benchmarks.estimate.steps import Job, estimate

from . import GIB, ROOT, in_workers, markdown

CASES = {
    "Llama-3-8B, 4-bit": Job("Llama-3-8B", bits=4),
    "Llama-3-8B, 4-bit, 256 tokens": Job("Llama-3-8B", bits=4, tokens=256),
    "Qwen3-0.6B, bfloat16": Job("Qwen3-0.6B"),
    "Llama-3.2-3B, float16": Job("Llama-3.2-3B", dtype="float16"),
    "Phi-3-mini, 4-bit": Job("Phi-3-mini", bits=4),
    "Qwen3-30B-A3B (experts), 4-bit": Job("Qwen3-30B-A3B", bits=4),
    "Llama-3.2-3B, every weight trained": Job("Llama-3.2-3B", full_tuning=True),
}
# Each column's contender and batch.
SIDES = {
    "mlx-lm": ("mlx-lm", 4),
    "mlx-lm, batch 1": ("mlx-lm", 1),
    **({"Unsloth, batch 1": ("unsloth", 1)} if "unsloth" in CONTENDERS else {}),
    "ours": ("ours", 4),
    "ours, batch 1": ("ours", 1),
}

PLOTTED = "Llama-3-8B, 4-bit"
FIT_LENGTHS = {
    "Llama-3.2-1B, bfloat16": (Job("Llama-3.2-1B"), [512, 2048, 8192]),
    PLOTTED: (CASES[PLOTTED], [256, 512, 1024, 2048, 4096, 8192]),
    "Qwen3-32B, 4-bit": (Job("Qwen3-32B", bits=4), [512, 2048, 8192]),
}
# Each column's contender, batch and checkpointing, and its line in the plot.
FIT_MODES = {
    "ours": ("ours", 4, False, "#0072b2"),
    # At batch 4 the estimate would be too low: docs/benchmarks.md says why.
    "ours, batch 1, checkpointed": ("ours", 1, True, "#0072b2"),
    "mlx-lm": ("mlx-lm", 4, False, "#d55e00"),
    "mlx-lm, batch 1": ("mlx-lm", 1, False, "#e69f00"),
    "mlx-lm, batch 1, checkpointed": ("mlx-lm", 1, True, "#e69f00"),
}
GIB_TICKS = [4, 8, 16, 32, 64, 128, 256]


def _estimates(calls: dict[tuple, tuple[Job, str]]) -> dict[tuple, Cost]:
    costs = in_workers(estimate, calls.values())
    return {key: costs[call] for key, call in calls.items()}


def memory() -> str:
    calls = {
        (name, side): (replace(job, batch=batch), who)
        for (name, job), (side, (who, batch)) in product(CASES.items(), SIDES.items())
    }
    costs, rows = _estimates(calls), []
    for name in CASES:
        row = {"model": name} | {side: f"{costs[name, side].peak / GIB:.1f}" for side in SIDES}
        for chip_name, chip in CHIPS.items():
            whole, one_row, ours = (
                costs[name, side].seconds(chip) for side in ("mlx-lm", "mlx-lm, batch 1", "ours")
            )
            row[f"{chip_name} time: mlx-lm ÷ ours"] = f"{min(whole, 4 * one_row) / ours:.2f}"
        rows.append(row)
    return markdown(rows)


def fit() -> str:
    """The table of docs/memory.md. It also draws docs/memory.png."""
    calls = {
        (model, tokens, mode): (replace(job, tokens=tokens, batch=batch, checkpoint=again), who)
        for model, (job, lengths) in FIT_LENGTHS.items()
        for tokens, (mode, (who, batch, again, _)) in product(lengths, FIT_MODES.items())
    }
    peaks = {key: cost.peak / GIB for key, cost in _estimates(calls).items()}
    _plot(peaks)
    return markdown(
        [
            {"model": model, "tokens per row": f"{tokens:,}"}
            | {mode: f"{peaks[model, tokens, mode]:.1f}" for mode in FIT_MODES}
            for model, (_, lengths) in FIT_LENGTHS.items()
            for tokens in lengths
        ]
    )


def _plot(peaks: dict[tuple, float]) -> None:
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes, (_, lengths) = figure.subplots(), FIT_LENGTHS[PLOTTED]
    for mode, (who, batch, checkpoint, color) in FIT_MODES.items():
        label = f"{who.replace('ours', 'swiglu-mlx')} at batch {batch}"
        label, style = (f"{label}, checkpointed", "--") if checkpoint else (label, "-")
        gib = [peaks[PLOTTED, tokens, mode] for tokens in lengths]
        axes.loglog(lengths, gib, "o", ms=4, ls=style, c=color, label=label)
    axes.set(
        title=f"Estimated memory on Metal for LoRA on {PLOTTED}",
        xlabel="tokens per row",
        ylabel="GiB, weights included",
    )
    for axis, ticks in ((axes.xaxis, lengths), (axes.yaxis, GIB_TICKS)):
        axis.set_ticks(ticks, [f"{tick:,}" for tick in ticks])
        axis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    note = "Estimated from each step's graph by MLX's allocation rules. Not measured on a GPU."
    figure.supxlabel(note, fontsize=8, color="#555555")
    figure.savefig(ROOT / "docs" / "memory.png", dpi=130)
