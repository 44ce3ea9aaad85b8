"""Each kind of work on one layer, ours beside its peers."""

from itertools import product

import mlx.core as mx
import pytest
from mlx_lm.models import activations

from benchmarks.peers import TORCH_DEVICE, numpy_step, torch_step
from benchmarks.workloads import Case, evaluated, floor_step, mlx_step
from swiglu_mlx import device, swiglu
from swiglu_mlx.cli.measure import held_bytes

GPU = device.gpu_backend()
TOKENS = 2048 if GPU else 256
TINY, AWKWARD, MIDDLE = (4, 64, 128), (252, 123, 431), (1024, 640, 1728)
SMOLLM2, LLAMA_1B = (TOKENS, 576, 1536), (TOKENS, 2048, 8192)
USUAL = [("full", "float32"), ("lora", "bfloat16"), ("qlora", "bfloat16")]

# For each table, the cases of the quick run and those that --full adds.
CASES = {
    "train": (
        [Case(*kind, *SMOLLM2) for kind in USUAL],
        [
            *(Case("full", "float32", *shape) for shape in (TINY, AWKWARD, MIDDLE, LLAMA_1B)),
            Case("full", "bfloat16", *SMOLLM2),
            Case("lora", "float32", *SMOLLM2),
            Case("experts", "float32", *SMOLLM2),
            # On a CPU, stock MLX takes seconds for each of these steps.
            *(Case(*kind, *LLAMA_1B) for kind in USUAL[1:] if GPU),
        ],
    ),
    "eval": (
        [Case(*kind, tokens, *SMOLLM2[1:]) for tokens in (TOKENS, 1) for kind in USUAL],
        [Case("full", "float32", *MIDDLE)],
    ),
}
FORMS = {"eager": False, "compiled": True}


def contenders(table, case):
    """(who, form) for each that can do this work."""
    in_both_forms = ["ours", "mlx-lm", *(["recompute", "checkpoint"] if table == "train" else [])]
    eager = [] if case.kind == "experts" else ["floor"]
    if case.kind in ("full", "lora"):
        in_both_forms += ["torch"] * bool(TORCH_DEVICE)
        eager += ["numpy"] * (case.dtype == "float32") + ["liger"] * (GPU == "cuda")
    return [*product(in_both_forms, FORMS), *product(eager, ["eager"])]


def cells():
    for table, (quick, more) in CASES.items():
        for case in sorted(quick + more):
            for who, form in contenders(table, case):
                marks = [pytest.mark.slow] * (case in more or (who, form) == ("torch", "compiled"))
                name = f"{table}-{case}-{who}-{form}"
                yield pytest.param(table, case, who, FORMS[form], marks=marks, id=name)


@pytest.mark.parametrize(("table", "case", "who", "compiled"), list(cells()))
def test_time(record, table, case, who, compiled):
    training = table == "train"
    if who in ("torch", "liger"):
        run = torch_step(who, case, compiled, training)
    elif who == "numpy":
        run = numpy_step(case, training)
    elif who == "floor":
        run = evaluated(floor_step(case, training))
    else:
        run = evaluated(mlx_step(who, case, compiled, training))
    record(run, table, case.labels(), who)


@pytest.mark.parametrize("who", ["ours", "recompute", "mlx-lm"])
@pytest.mark.parametrize(
    "case",
    [
        Case(*kind, 2048, 64, 192)
        for kind in [*USUAL, ("full", "bfloat16"), ("lora", "float32"), ("experts", "float32")]
    ],
    ids=str,
)
def test_held(record, case, who):
    shallow, deep = (mlx_step(who, case, compiled=True, depth=depth) for depth in (2, 4))
    per_layer = (held_bytes(deep) - held_bytes(shallow)) / 2
    record(evaluated(shallow), "held", case.labels(), who, warm_up=False, rounds=1, held=per_layer)


@pytest.mark.parametrize("who", ["ours", "mlx-lm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [TINY, SMOLLM2], ids=["tiny", "SmolLM2"])
@pytest.mark.parametrize("direction", ["forward", "forward and backward"])
def test_gate(record, direction, shape, dtype, who):
    case = Case("full", dtype, *shape)
    gate_fn = swiglu if who == "ours" else activations.swiglu
    gate, up, d_h = (case.normal(case.tokens, case.hidden) for _ in range(3))

    def step():
        return gate_fn(gate, up) if direction == "forward" else mx.vjp(gate_fn, [gate, up], [d_h])

    row = {"work": f"{direction}, {dtype}", "tokens x hidden": f"{case.tokens} x {case.hidden}"}
    record(evaluated(step), "gate", row, who)


@pytest.mark.parametrize("what", ["copy", "forward", "backward"] if GPU else [])
def test_kernel_bandwidth(record, what):
    case = Case("full", "bfloat16", 8192, 4096, 14336)
    gate, up, d_h = (case.normal(case.tokens, case.hidden) for _ in range(3))
    step, arrays = {
        "copy": (lambda: -gate, 2),
        "forward": (lambda: swiglu(gate, up), 3),
        "backward": (lambda: mx.vjp(swiglu, [gate, up], [d_h])[1], 6),
    }[what]
    record(evaluated(step), "bandwidth", {"kernel": what}, moved=arrays * gate.nbytes)
