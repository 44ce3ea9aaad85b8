"""The matrix: each kind of work on one layer, ours beside its peers."""

import itertools

import mlx.core as mx
import pytest
from mlx_lm.models import activations

from benchmarks.peers import numpy_step, torch_step
from benchmarks.workloads import Case, build_layer, evaluated, floor_step, mlx_step
from swiglu_mlx import swiglu
from swiglu_mlx.backend import device
from swiglu_mlx.cli.measure import held_bytes, peak_bytes

GPU = device.gpu_backend()
TOKENS = 2048 if GPU else 256
SHAPES = {
    "tiny": (4, 64, 128),
    "awkward": (252, 123, 431),
    "narrow": (2 * TOKENS, 512, 1408),
    "SmolLM2-135M": (TOKENS, 576, 1536),
    "middle": (TOKENS + 128, 1024, 2816),
    "wide": (TOKENS, 2048, 5632),
    "Llama-3.2-1B": (TOKENS, 2048, 8192),
    "Llama-3-8B": (TOKENS, 4096, 14336),
}
KINDS = [
    ("full", "float32"),
    ("full", "bfloat16"),
    ("full", "float16"),
    ("lora", "float32"),
    ("lora", "bfloat16"),
    ("qlora", "bfloat16"),
    ("experts", "float32"),
    ("experts", "bfloat16"),
]
FORMS = {"eager": False, "compiled": True}


def contenders(work, kind, dtype):
    """(who, form) for each that can do this work."""
    both = ["ours", "mlx-lm", *(["recompute", "checkpoint"] if work == "train" else [])]
    eager = [] if kind == "experts" else ["floor"]
    if kind in ("full", "lora"):
        both.append("torch")
        eager += ["numpy"] * (dtype == "float32") + ["liger"] * (GPU == "cuda")
    return [*itertools.product(both, FORMS), *itertools.product(eager, ["eager"])]


def shapes_for(work, kind, dtype):
    """The shapes of the quick run, and those that --full adds."""
    usual = (kind, dtype) in (("full", "float32"), ("lora", "bfloat16"), ("qlora", "bfloat16"))
    if work != "train":
        large = usual and (GPU or dtype == "float32")
        return ["SmolLM2-135M"] if usual else [], ["Llama-3.2-1B"] if large else []
    small = ["tiny", "awkward", "SmolLM2-135M"]
    if GPU:
        return [*small, "Llama-3.2-1B"], ["narrow", "middle", "Llama-3-8B"]
    # On a CPU, stock MLX takes seconds per step for the larger shapes, unless they are float32.
    if (kind, dtype) == ("full", "float32"):
        return small, ["narrow", "middle", "Llama-3.2-1B", "Llama-3-8B"]
    if usual or (kind, dtype) == ("full", "bfloat16"):
        return small, ["narrow", "middle", "wide"]
    return (small[:2], small[2:]) if dtype == "float32" else ([], small[2:])


def cells():
    for work, (kind, dtype) in itertools.product(("train", "prefill", "decode"), KINDS):
        quick, more = shapes_for(work, kind, dtype)
        for shape, (who, form) in itertools.product(quick + more, contenders(work, kind, dtype)):
            tokens, dims, hidden = SHAPES[shape]
            if kind == "qlora" and dims % 64:
                continue
            if (
                kind == "experts"
                and dtype != "float32"
                and who in ("mlx-lm", "checkpoint")
                and not GPU
            ):
                continue  # MLX has no half-precision gather_mm on a CPU
            if who == "checkpoint" and shape in more and not GPU and dtype != "float32":
                continue  # slower still
            case = Case(kind, dtype, 1 if work == "decode" else tokens, dims, hidden)
            marks = [pytest.mark.slow] * (shape in more or (who, form) == ("torch", "compiled"))
            name = f"{work}-{case}-{who}-{form}"
            yield pytest.param(work, shape, case, who, form, marks=marks, id=name)


@pytest.mark.parametrize(("work", "shape", "case", "who", "form"), list(cells()))
def test_layer(record, benchmark, work, shape, case, who, form):
    benchmark.group = f"{work} {case}"
    training, facts = work == "train", {}
    if who in ("torch", "liger"):
        run, facts["held"] = torch_step(who, case, FORMS[form], training)
    elif who == "numpy":
        run = numpy_step(case, training)
    elif who == "floor":
        run = evaluated(floor_step(case, training))
    else:
        step = mlx_step(who, case, FORMS[form], training)
        run = evaluated(step)
        if training:
            facts["held"] = held_bytes(step)
        facts["peak"] = peak_bytes(step)
    record(run, table=work, shape=shape, case=case, who=who, form=form, **facts)


@pytest.mark.parametrize("who", ["ours", "mlx-lm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", ["tiny", "SmolLM2-135M"])
@pytest.mark.parametrize("call", ["swiglu", "grad of swiglu", "backward"])
def test_interface(record, benchmark, call, shape, dtype, who):
    case = Case("full", dtype, *SHAPES[shape])
    benchmark.group = row = f"{call}, {dtype}, {shape}"
    gate_fn = swiglu if who == "ours" else activations.swiglu
    gate, up, d_h = (case.normal(case.tokens, case.hidden) for _ in range(3))
    layer, x = build_layer(who, case), case.normal(case.tokens, case.dims)
    stock_step = mlx_step("mlx-lm", case, compiled=False)
    step = {
        "swiglu": lambda: gate_fn(gate, up),
        "grad of swiglu": lambda: mx.vjp(gate_fn, [gate, up], [d_h]),
        "backward": lambda: layer.backward(x, x) if who == "ours" else stock_step()[1],
    }[call]
    record(evaluated(step), table="interfaces", row=row, who=who)


@pytest.mark.skipif(not GPU, reason="the gate's kernels need a GPU")
@pytest.mark.parametrize("what", ["copy", "forward", "backward"])
def test_kernel_bandwidth(record, what):
    case = Case("full", "bfloat16", *SHAPES["Llama-3-8B"])
    gate, up, d_h = (case.normal(4 * case.tokens, case.hidden) for _ in range(3))
    step, arrays = {
        "copy": (lambda: -gate, 2),
        "forward": (lambda: swiglu(gate, up), 3),
        "backward": (lambda: mx.vjp(swiglu, [gate, up], [d_h])[1], 6),
    }[what]
    record(evaluated(step), table="bandwidth", row=what, moved=arrays * gate.nbytes)
