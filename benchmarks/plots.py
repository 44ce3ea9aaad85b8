"""The two plots of the report."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

Record = dict[str, Any]

LABELS = {
    "ours": ("SwiGLU", "#0072b2"),
    "recompute": ("SwiGLU, recompute=True", "#009e73"),
    "mlx-lm": ("mlx-lm", "#d55e00"),
    "checkpoint": ("mlx-lm, checkpointed", "#e69f00"),
    "torch": ("PyTorch", "#7b3294"),
    "liger": ("Liger", "#cc79a7"),
    "numpy": ("NumPy", "#56b4e9"),
    "floor": ("matmuls alone", "#777777"),
}
PLAIN_NUMBERS = StrMethodFormatter("{x:,.0f}")


def memory_against_tokens(records: list[Record], caption: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for who in ("mlx-lm", "checkpoint", "ours", "recompute"):
        own = [r for r in records if r["who"] == who and r["case"][:2] == ("lora", "float32")]
        points = sorted((r["case"].tokens, r["peak"] / 2**20) for r in own)
        label, color = LABELS[who]
        axes.loglog([x for x, _ in points], [y for _, y in points], "o-", color=color, label=label)
    axes.set(title="LoRA training step of four layers", xlabel="tokens", ylabel="peak memory (MiB)")
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    _save(figure, caption, path)


def time_against_memory(records: list[Record], caption: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panels = [("full", "float32"), ("lora", "bfloat16")]
    for axes, work in zip(figure.subplots(1, 2), panels, strict=True):
        chosen = [r for r in records if r["case"][:2] == work and r["shape"] == "SmolLM2-135M"]
        for who, (label, color) in LABELS.items():
            if own := [r for r in chosen if r["who"] == who and "held" in r]:
                best = min(own, key=lambda record: record["seconds"])
                axes.plot(
                    best["held"] / 2**20, best["seconds"] * 1e3, "o", ms=9, c=color, label=label
                )
        axes.set(
            title=", ".join(work), xlabel="held for the backward pass (MiB)", ylabel="step (ms)"
        )
        axes.set_xlim(left=0)
        if work[1] == "float32":
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
            axes.legend(loc="lower right", framealpha=1, markerscale=0.7)
        else:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.suptitle("One SmolLM2-135M layer, each in its faster form: lower left is better")
    _save(figure, caption, path)


def _save(figure: Figure, caption: str, path: Path) -> None:
    figure.supxlabel(caption, fontsize=8, color="#555555")
    figure.savefig(path, dpi=130)
