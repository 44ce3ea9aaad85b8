"""The README's plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

MODEL = "Llama-3-8B, 4-bit"
LINES = {
    "mlx-lm": ("mlx-lm at its default batch of 4", "#d55e00", "-"),
    "mlx-lm, batch 1": ("mlx-lm at batch 1", "#e69f00", "-"),
    "mlx-lm, batch 1, checkpointed": ("mlx-lm at batch 1, --grad-checkpoint", "#e69f00", "--"),
    "ours": ("swiglu-mlx at batch 4", "#0072b2", "-"),
    "ours, batch 1": ("swiglu-mlx at batch 1", "#56b4e9", ":"),
    "ours, checkpointed": ("swiglu-mlx at batch 4, --grad-checkpoint", "#0072b2", "--"),
}
GIB_TICKS = [4, 8, 16, 32, 64, 128, 256]


def memory_against_length(cells: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    cells = [cell for cell in cells if dict(cell["row"])["model"] == MODEL]
    for who, (label, color, style) in LINES.items():
        own = [cell for cell in cells if cell["who"] == who]
        gib = [(cell["resident"] + cell["peak"]) / 2**30 for cell in own]
        axes.loglog(list(map(_tokens, own)), gib, "o", ms=4, ls=style, c=color, label=label)
    axes.set(
        title=f"Estimated memory on Metal for LoRA on {MODEL}",
        xlabel="tokens per row",
        ylabel="GiB, weights included",
    )
    for axis, ticks in ((axes.xaxis, sorted(set(map(_tokens, cells)))), (axes.yaxis, GIB_TICKS)):
        axis.set_ticks(ticks, [f"{tick:,}" for tick in ticks])
        axis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    note = "Estimated from each step's graph by MLX's allocation rules. Not measured on a GPU."
    figure.supxlabel(note, fontsize=8, color="#555555")
    figure.savefig(path, dpi=130)


def _tokens(cell: dict[str, Any]) -> int:
    return dict(cell["row"])["tokens per row"]
