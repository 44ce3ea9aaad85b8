"""What each table of the report says, and how it gets its columns from the cells of a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

Cell = dict[str, Any]  # what one benchmark filed, and its "seconds"
# Called with a row's cells by contender, and with its own contender if each has a row to itself.
Column = Callable[[dict[str, Cell], str], str]

SUBJECT = ""  # in a column, stands for the row's own contender
UNITS = {"ms": 1e-3, "s": 1, "MiB": 2**20, "GiB": 2**30, "TFLOP": 1e12, "": 1}


class Table(NamedTuple):
    title: str
    about: str
    columns: dict[str, Column]
    row_for_each: dict[str, str] | None = None  # contenders, with the name that their rows show


def number(value: float) -> str:
    """With three significant digits, or more before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def amount(key: str, unit: str, who: str = SUBJECT) -> Column:
    return lambda cells, own: number(cells[who or own][key] / UNITS[unit])


def ratio(key: str, over: str, under: str = SUBJECT, places: int = 2) -> Column:
    return lambda cells, own: f"{cells[over][key] / cells[under or own][key]:.{places}f}"


def loss(pick: Callable[[Cell], float]) -> Column:
    return lambda cells, own: f"{pick(cells[own]):.3f}"


def all_memory(who: str) -> Column:
    return lambda cells, _: f"{(cells[who]['resident'] + cells[who]['peak']) / 2**30:.1f}"


def times(unit: str = "ms", peer: str = "mlx-lm") -> dict[str, Column]:
    return {
        f"{peer} ({unit})": amount("seconds", unit, peer),
        f"ours ({unit})": amount("seconds", unit, "ours"),
        f"time: {peer} ÷ ours": ratio("seconds", peer, "ours"),
    }


def peaks(unit: str, peer: str = "mlx-lm") -> dict[str, Column]:
    return {
        f"peak, {peer} ({unit})": amount("peak", unit, peer),
        f"peak, ours ({unit})": amount("peak", unit, "ours"),
        f"peak: {peer} ÷ ours": ratio("peak", peer, "ours"),
    }


AGAINST_STOCK = peaks("GiB") | {
    "bytes moved: mlx-lm ÷ ours": ratio("moved", "mlx-lm", "ours"),
    "FLOPs: mlx-lm ÷ ours": ratio("flops", "mlx-lm", "ours", places=3),
    "launches: ours ÷ mlx-lm": ratio("launches", "ours", "mlx-lm"),
}
COUNTS = {
    "peak (GiB)": amount("peak", "GiB"),
    "bytes moved (GiB)": amount("moved", "GiB"),
    "matmuls (TFLOP)": amount("flops", "TFLOP"),
    "launches": amount("launches", ""),
}
PEERS = {
    "mlx-lm": "mlx-lm",
    "mlx-lm-by-row": "mlx-lm at batch 1, accumulating",
    "unsloth": "Unsloth",
    "ours": "ours",
}
LAYER_TIMES = times() | {
    "ours, `recompute` (ms)": amount("seconds", "ms", "recompute"),
    "mlx-lm, checkpointed (ms)": amount("seconds", "ms", "checkpoint"),
    "PyTorch (ms)": amount("seconds", "ms", "torch"),
    "PyTorch with Liger (ms)": amount("seconds", "ms", "liger"),
    "NumPy (ms)": amount("seconds", "ms", "numpy"),
    "its matmuls alone (ms)": amount("seconds", "ms", "floor"),
}
ONLY_OURS = {"ours": ""}

ESTIMATED = {
    "four rows": Table(
        "LoRA at 4 x 2048 tokens",
        "The largest batch that mlx-lm makes at its defaults. Checkpointing is on both sides.",
        AGAINST_STOCK,
    ),
    "public data": Table(
        "4-bit LoRA on public data",
        "The lengths of 64 rows of [each set](../benchmarks/data/README.md), with prompts masked.",
        AGAINST_STOCK,
    ),
    "peers": Table("Other ways to save memory", "Llama-3.2-1B with 4-bit LoRA.", COUNTS, PEERS),
    "parts": Table(
        "What each part adds",
        "Llama-3.2-1B with 4-bit LoRA. Each line keeps the parts above it.",
        COUNTS,
        {
            "mlx-lm": "mlx-lm",
            "mlps": "+ the MLPs (`patch`)",
            "projections": "+ the other projections (`patch`)",
            "head": "+ the tiled head (`lm_loss`)",
            "ours": "+ grouped rows (`lm_value_and_grad`)",
        },
    ),
    "one row": Table(
        "LoRA at 1 x 2048 tokens",
        "One row has no padding to skip and nothing to split. The code was tuned on Qwen3-0.6B, "
        "Llama-3.2-1B and Llama-3-8B, and not on the other models.",
        AGAINST_STOCK,
    ),
    "other tuning": Table(
        "Full fine-tuning and experts",
        "At 1 x 2048 tokens. OLMoE and Qwen3-30B-A3B are mixtures of experts.",
        AGAINST_STOCK,
    ),
    "estimated check": Table(
        "The stack of `swiglu-mlx check`",
        "The layers that the command measures on a GPU.",
        {
            "peak, plain autodiff (MiB)": amount("peak", "MiB", "plain"),
            "peak, default mode (MiB)": amount("peak", "MiB", "default"),
            "peak, `recompute` (MiB)": amount("peak", "MiB", "recompute"),
        },
    ),
}

MEASURED = {
    "fine-tuning": Table(
        "SmolLM2 through both commands",
        "A float32 copy of SmolLM2-135M-Instruct, so that mlx-lm has a fast matmul too. "
        "One pass over [200 rows of WikiSQL](../benchmarks/data/README.md) with "
        "`--mask-prompt` and the default batch of 4. The time and the peak cover the whole "
        "process. mlx-lm's training loss also counts the first padding token of each row. "
        "The test loss does not: it is computed in mlx-lm, alike for both, on 16 other rows.",
        {
            "time (s)": amount("seconds", "s"),
            "peak, with weights (MiB)": amount("peak", "MiB"),
            "training loss, first 10 steps": loss(lambda cell: cell["losses"][0]),
            "training loss, last 10 steps": loss(lambda cell: cell["losses"][-1]),
            "test loss": loss(lambda cell: cell["test_loss"]),
        },
        {"mlx-lm": "`mlx_lm.lora`", "ours": "`swiglu-mlx lora`"},
    ),
    "float32 step": Table(
        "A LoRA step in float32",
        "The shortened SmolLM2. In float32 every contender has the same fast matmul.",
        {
            "time (s)": amount("seconds", "s"),
            "time: mlx-lm ÷ this": ratio("seconds", "mlx-lm"),
            "peak (MiB)": amount("peak", "MiB"),
        },
        PEERS,
    ),
    "SmolLM2 step": Table(
        "A LoRA step by type of weights",
        "The whole of SmolLM2-135M, at 2 x 128 tokens.",
        times("s") | {"PyTorch (s)": amount("seconds", "s", "torch")} | peaks("MiB"),
    ),
    "model eval": Table(
        "A patched model in eval mode", "The shortened SmolLM2. One token is decoding.", times()
    ),
    "logprobs": Table(
        "`token_logprobs`",
        "The value and gradient through SmolLM2's frozen head in float32. "
        "The plain form computes all the logits at once.",
        times(peer="plain") | peaks("MiB", "plain"),
    ),
    "held": Table(
        "What one layer holds for the backward pass",
        "Compiled, and with the layer's input.",
        {
            "mlx-lm (MiB)": amount("held", "MiB", "mlx-lm"),
            "ours (MiB)": amount("held", "MiB", "ours"),
            "held: mlx-lm ÷ ours": ratio("held", "mlx-lm", "ours"),
            "ours, `recompute` (MiB)": amount("held", "MiB", "recompute"),
        },
    ),
    "train": Table("One layer's training step", "Each in its faster form.", LAYER_TIMES),
    "eval": Table(
        "One layer in eval mode", "Each in its faster form. One token is decoding.", LAYER_TIMES
    ),
    "gate": Table("The gate alone", "`swiglu(gate, up)` beside mlx-lm's.", times()),
    "bandwidth": Table(
        "The gate's kernels beside a copy",
        "In bfloat16.",
        {"time (ms)": amount("seconds", "ms"), "bytes moved (MiB)": amount("moved", "MiB")},
        ONLY_OURS,
    ),
    "building": Table(
        "Building the graph",
        "Tracing and compiling a step, once for each shape, with nothing evaluated. "
        "A Llama of width 16, with adapter dropout and checkpointing in every block.",
        times("s"),
    ),
    "loading": Table(
        "Loading one layer",
        "From a checkpoint of 24 layers in 4 shards, which are in the page cache.",
        {
            "time (ms)": amount("seconds", "ms"),
            "bytes read (MiB)": amount("read", "MiB"),
            "peak (MiB)": amount("peak", "MiB"),
        },
        ONLY_OURS,
    ),
    "start-up": Table(
        "Start-up", "With warm caches.", {"time (ms)": amount("seconds", "ms")}, ONLY_OURS
    ),
}

FIT_COLUMNS = {
    "weights, adapters and optimizer": lambda cells, _: f"{cells['ours']['resident'] / 2**30:.1f}",
    "ours": all_memory("ours"),
    "ours, `--recompute`": all_memory("recompute"),
    "ours, `--grad-checkpoint`": all_memory("ours, checkpointed"),
    "ours, batch 1": all_memory("ours, batch 1"),
    "mlx-lm": all_memory("mlx-lm"),
    "mlx-lm, batch 1": all_memory("mlx-lm, batch 1"),
    "mlx-lm, batch 1, `--grad-checkpoint`": all_memory("mlx-lm, batch 1, checkpointed"),
}
