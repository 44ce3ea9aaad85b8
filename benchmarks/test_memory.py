"""What a layer holds, and the peak of a stack of layers."""

import pytest

from benchmarks.workloads import Case, evaluated, mlx_step
from swiglu_mlx.cli.measure import held_bytes, peak_bytes

slow = pytest.mark.slow
PER_LAYER = [
    Case("full", "float32", 2048, 64, 192),
    Case("full", "bfloat16", 2048, 64, 192),
    Case("lora", "float32", 2048, 64, 192),
    Case("lora", "bfloat16", 2048, 64, 192),
    Case("qlora", "bfloat16", 2048, 64, 192),
    Case("experts", "float32", 1024, 64, 192),
    Case("experts", "float32", 2048, 128, 48),  # narrow experts, in Qwen3-30B-A3B's proportions
]
STACK_DEPTH = 4


@pytest.mark.parametrize("who", ["ours", "recompute", "mlx-lm"])
@pytest.mark.parametrize("form", [pytest.param("eager", marks=slow), "compiled"])
@pytest.mark.parametrize("case", PER_LAYER, ids=str)
def test_per_layer(record, benchmark, case, form, who):
    depths = 4, 12
    steps = [mlx_step(who, case, form == "compiled", depth=depth) for depth in depths]
    facts = {}
    for name, measure in (("held", held_bytes), ("slope", peak_bytes)):
        shallow, deep = map(measure, steps)
        facts[name] = (deep - shallow) / (depths[1] - depths[0])
    benchmark.group = f"per layer {case}"
    record(
        evaluated(steps[0]), once=True, table="per layer", case=case, who=who, form=form, **facts
    )


@pytest.mark.parametrize("who", ["ours", "recompute", "mlx-lm", "checkpoint"])
@pytest.mark.parametrize(
    "case",
    [
        *(Case("lora", "float32", tokens, 128, 448) for tokens in (512, 1024, 4096, 16384)),
        pytest.param(Case("lora", "float32", 163840, 128, 448), marks=slow),
        pytest.param(Case("full", "float32", 16384, 512, 1792), marks=slow),
        pytest.param(Case("lora", "bfloat16", 16384, 128, 448), marks=slow),
    ],
    ids=str,
)
def test_stack(record, benchmark, case, who):
    step = mlx_step(who, case, compiled=True, depth=STACK_DEPTH)
    benchmark.group = f"stack {case}"
    facts = {"table": "stack", "case": case, "who": who, "peak": peak_bytes(step)}
    record(evaluated(step), once=case.tokens * case.dims > 2**21, **facts)
