"""Each kind of work on one layer, ours beside its peers."""

from itertools import product

import mlx.core as mx
import pytest
from mlx_lm.models import activations

from benchmarks.peers import TORCH_DEVICE, numpy_peer, torch_peer
from benchmarks.summary import COLUMNS
from benchmarks.workloads import Case, evaluated, floor_step, mlx_step
from swiglu_mlx import device, swiglu
from swiglu_mlx.cli.measure import held_bytes

GPU = device.gpu_backend()
TOKENS = 2048 if GPU else 256
TINY, AWKWARD, MIDDLE = (4, 64, 128), (252, 123, 431), (1024, 640, 1728)
SMOLLM2, LLAMA_1B = (TOKENS, 576, 1536), (TOKENS, 2048, 8192)
USUAL = [("full", "float32"), ("full", "bfloat16"), ("lora", "bfloat16"), ("qlora", "bfloat16")]
OTHERS = [("lora", "float32"), ("experts", "float32")]
FORMS = {"eager": False, "compiled": True}


def cases(table, shape):
    """The cases of the quick run, and those that --full adds."""
    quick = [Case(*kind, *(shape or SMOLLM2)) for kind in USUAL]
    if table == "eval":
        decoding = [case._replace(tokens=1) for case in quick if not shape]
        return quick + decoding, [] if shape else [Case("full", "float32", *MIDDLE)]
    more = [Case(*kind, *(shape or SMOLLM2)) for kind in OTHERS]
    if not shape:
        more += [Case("full", "float32", *size) for size in (TINY, AWKWARD, MIDDLE, LLAMA_1B)]
        # On a CPU, stock MLX takes seconds for each of these steps.
        more += [Case(*kind, *LLAMA_1B) for kind in USUAL[1:] if GPU]
    return quick, more


def contenders(table, case):
    """(who, form) for each that can do this work."""
    in_both_forms = ["ours", "mlx-lm", *["recompute"] * (table == "train")]
    eager = [] if case.kind == "experts" else ["floor"]
    if case.kind in ("full", "lora"):
        in_both_forms += ["torch"] * bool(TORCH_DEVICE)
        eager += ["numpy"] * (case.dtype == "float32") + ["liger"] * (GPU == "cuda")
    return [*product(in_both_forms, FORMS), *product(eager, ["eager"])]


def cells(shape):
    for table in ("train", "eval"):
        quick, more = cases(table, shape)
        for case in quick + more:
            for who, form in contenders(table, case):
                is_slow = case in more or who not in COLUMNS or (who, form) == ("torch", "compiled")
                marks = [pytest.mark.slow] * is_slow
                name = f"{table}-{case}-{who}-{form}"
                yield pytest.param(table, case, who, FORMS[form], marks=marks, id=name)


def pytest_generate_tests(metafunc):
    if metafunc.function is test_layer:
        chosen = list(cells(metafunc.config.getoption("shape")))
        metafunc.parametrize(("table", "case", "who", "compiled"), chosen)


@pytest.fixture
def shape(case):
    """A test that takes this fixture is kept by --shape."""
    if case.kind == "qlora" and (case.dims % 64 or case.hidden % 64):
        pytest.skip("quantizing needs a D and an H that are multiples of 64")


@pytest.mark.usefixtures("shape")
def test_layer(record, table, case, who, compiled):
    training = table == "train"
    if who in ("torch", "liger", "numpy"):
        peer = (
            numpy_peer(case, training)
            if who == "numpy"
            else torch_peer(who, case, compiled, training)
        )
        record(peer.step, table, case.labels(), who, **peer.memory())
    elif who == "floor":
        record(evaluated(floor_step(case, training)), table, case.labels(), who)
    else:
        step = mlx_step(who, case, compiled, training)
        memory = {"held": held_bytes(step)} if training else {}
        record(evaluated(step), table, case.labels(), who, **memory)


@pytest.mark.parametrize("who", ["ours", "mlx-lm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [TINY, SMOLLM2], ids=["tiny", "SmolLM2"])
@pytest.mark.parametrize("direction", ["forward", "forward and backward"])
def test_gate(record, direction, size, dtype, who):
    case = Case("full", dtype, *size)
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
    record(evaluated(step), "bandwidth", {"kernel": f"{what}, {arrays} arrays moved"})
