"""The kernel text and its launch code, built by the host's compilers. No test here needs a GPU."""

import io
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from swiglu_mlx import swiglu
from swiglu_mlx.gate import ACTIVATIONS, kernel_backend, kernels
from tests.support.compare import assert_close, to_numpy
from tests.support.host_gpu import BACKENDS, Buffer, host_gpu, run_rows, with_real_kernel_nodes
from tests.support.host_gpu.compilers import type_check
from tests.support.host_gpu.sources import DTYPES, every_source, recorded_launch
from tests.support.layers import MODES
from tests.support.parity import (
    assert_parity,
    each_activation,
    each_dtype,
    each_mode,
    exact_gate,
    inputs,
    make_layer,
    on,
    plain,
)

SILU = ACTIVATIONS["silu"]
each_backend = pytest.mark.parametrize("backend", BACKENDS)
# A failed trial would quietly put MLX ops in the place of what is being tested.
pytestmark = pytest.mark.filterwarnings("error:The .* kernel for:RuntimeWarning")


def samples(size, dtype):
    return [*inputs((size,), dtype, scale=4), inputs((size,), dtype, seed=2)[0]]


def assert_exact(activation, arrays, outputs):
    eps = max(mx.finfo(arrays[0].dtype).eps, 1e-5)
    for found, expected in zip(outputs, exact_gate(activation, *arrays).values(), strict=False):
        np.testing.assert_allclose(to_numpy(found), expected, rtol=eps, atol=2e-5)


def assert_both_kernels_exact(backend, activation, arrays):
    with host_gpu(backend):
        for given in (arrays[:2], arrays):
            outputs = kernels.launch(backend, ACTIVATIONS[activation], *given)
            assert len(outputs) == (3 if given is arrays else 1)
            assert_exact(activation, arrays, outputs)


@each_dtype(*DTYPES)
@each_activation
@each_backend
def test_every_variant_matches_float64(backend, activation, dtype):
    assert_both_kernels_exact(backend, activation, samples(5000, dtype))


@pytest.mark.parametrize("size", [8, 31, 32, 33, 97, 127, 128, 129, 1023, 1024, 1025, 1153])
@each_backend
def test_every_element_is_written_and_none_beyond(backend, size):
    assert_both_kernels_exact(backend, "silu", samples(size, mx.float16))


@pytest.mark.parametrize("extra", [-1, 0, 1, 777])
@each_backend
def test_a_grid_of_several_rows_covers_the_array(backend, extra, monkeypatch):
    monkeypatch.setattr(kernels, "GRID_WIDTH", 2 * kernels.GROUP)
    size = 3 * kernels.GRID_WIDTH * kernels.PER_THREAD + extra
    assert_both_kernels_exact(backend, "silu", samples(size, mx.float32))


@pytest.mark.parametrize("boundary", [2**31, 2**32, 2**34])
@each_backend
def test_indices_past_32_bits_reach_the_right_elements(backend, boundary):
    tail = 1024 + 512
    huge = mx.broadcast_to(mx.zeros((), mx.bfloat16), ((boundary + tail) // 512, 512))
    spec, call = recorded_launch(backend, SILU, huge, huge, huge)
    # Only the last row of the grid runs, and only its elements exist.
    arrays = samples(tail, mx.bfloat16)
    buffers = [Buffer.holding(call["inputs"][0]), *(Buffer.holding(a, boundary) for a in arrays)]
    outputs = [Buffer((tail,), mx.bfloat16, boundary) for _ in range(3)]
    run_rows(backend, spec, call, buffers + outputs, [call["grid"][1] - 1])
    assert_exact("silu", arrays, [buffer.read() for buffer in outputs])


def test_the_harness_notices_a_write_past_the_end(monkeypatch):
    monkeypatch.setattr(kernels, "_BODY", kernels._BODY + "hidden[total] = T(0.0f);")
    with host_gpu(), pytest.raises(AssertionError, match="out of bounds"):
        kernels.launch("metal", SILU, mx.ones(9), mx.ones(9))


@each_backend
def test_every_variant_has_its_own_name(backend):
    assert len({source.name for source in every_source(backend)}) == len(ACTIVATIONS) * 3 * 2


def test_the_metal_sources_type_check_with_address_spaces():
    sources = every_source("metal")
    assert all(source.text.isascii() for source in sources)  # MLX passes them on as ASCII
    type_check(sources)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("count[0]", "*(const device uint64_t*)count", "address space"),
        ("T(h)", "h", "no viable overloaded '='"),
        ("column", "thread", "poisoned"),
    ],
)
def test_the_type_check_refuses_what_metal_would(right, wrong, message):
    source = next(source for source in every_source("metal") if "bfloat16" in source.name)
    with pytest.raises(RuntimeError, match=message):
        type_check([replace(source, text=source.text.replace(right, wrong))])


@each_backend
def test_a_step_launches_one_kernel_in_each_direction(backend):
    with host_gpu(backend) as launches:
        assert kernel_backend(SILU, mx.bfloat16) == backend
        launches.clear()
        assert_parity(make_layer(24, 41, mx.bfloat16, rank=4), *inputs((13, 24), mx.bfloat16))
    assert launches == ["swiglu_silu_forward", "swiglu_silu_backward"]


@pytest.mark.parametrize(("size", "dtype"), [(0, mx.float32), (7, mx.float32), (64, mx.float64)])
def test_tiny_and_float64_inputs_launch_nothing(size, dtype):
    with host_gpu() as launches:
        gate, up, d_h = samples(size, dtype)
        [h], grads = mx.vjp(swiglu, [gate, up], [d_h])
        assert_exact("silu", [gate, up, d_h], [h, *grads])
    assert launches == []


def squared(fn):
    return lambda x: mx.square(fn(x)).sum()


def jvp(fn):
    return lambda x: mx.jvp(fn, [x], [mx.cos(x)])[1][0]


TRANSFORMS = {
    "grad of grad": lambda fn: mx.grad(squared(mx.grad(squared(fn)))),
    "jvp": jvp,
    "jvp of grad": lambda fn: jvp(mx.grad(squared(fn))),
    "grad of jvp": lambda fn: mx.grad(squared(jvp(fn))),
    "grad of checkpoint": lambda fn: mx.grad(squared(mx.checkpoint(fn))),
}
BATCHED_TRANSFORMS = {
    "vmap": mx.vmap,
    "vmap of grad": lambda fn: mx.vmap(mx.grad(squared(fn))),
    "grad of vmap": lambda fn: mx.grad(squared(mx.vmap(fn))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@each_mode
def test_derivatives_through_the_kernels_match_plain_mlx(mode, transform):
    with on("host-metal"):
        mlp, x = make_layer(8, 12, mx.float32, **MODES[mode]), inputs((10, 8), mx.float32)[0]
        apply = TRANSFORMS[transform]
        assert_close(apply(mlp.__call__)(x), apply(lambda x: plain(mlp, x))(x), 1e-5)


def kernel_nodes(*arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count('"CustomKernel"')


@pytest.mark.parametrize("transform", TRANSFORMS | BATCHED_TRANSFORMS)
@each_mode
def test_no_transform_asks_a_real_kernel_node_for_a_rule(mode, transform):
    with on("cpu"):
        mlp, x = make_layer(8, 12, mx.float32, **MODES[mode]), inputs((2, 5, 8), mx.float32)[0]
        apply = (TRANSFORMS | BATCHED_TRANSFORMS)[transform]
        found = with_real_kernel_nodes(lambda: apply(mlp.__call__)(x))
        assert found.shape == x.shape
        if transform in BATCHED_TRANSFORMS:  # plain ops have taken the kernels' place
            assert kernel_nodes(found) == 0
            assert_close(found, apply(lambda x: plain(mlp, x))(x), 1e-5)


def test_a_compiled_step_has_one_kernel_node_in_each_direction():
    mlp, x = make_layer(8, 12, mx.float32), mx.ones((20, 8))
    step = mx.compile(mx.value_and_grad(squared(mlp)))
    assert kernel_nodes(*with_real_kernel_nodes(lambda: step(x))) == 2


FAULTS = {
    "does not build": ("SIGMOID(g)", "SIGMOID(undeclared)", "undeclared"),
    "wrong forward": ("h = value * u", "h = value", "results are wrong"),
    "wrong backward": ("dh_du = value", "dh_du = slope", "results are wrong"),
}


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    """Break silu's kernel, and give the reason that the warning should name."""
    right, wrong, reason = FAULTS[request.param]
    broken = replace(SILU, kernel=SILU.kernel.replace(right, wrong))
    monkeypatch.setitem(ACTIVATIONS, "silu", broken)
    return reason


@each_backend
def test_a_faulty_kernel_warns_once_and_mlx_ops_take_over(backend, fault):
    mlp, (x, d_out) = make_layer(24, 41, mx.float32), inputs((13, 24), mx.float32)
    with host_gpu(backend) as launches:
        with pytest.warns(RuntimeWarning, match=f"(?s){backend} kernel for silu.*{fault}") as seen:
            assert_parity(mlp, x, d_out)
        launches.clear()
        assert_parity(mlp, x, d_out)
    assert (len(seen), launches) == (1, [])


def test_the_trial_fails_a_kernel_from_inside_a_compiled_gradient(fault):
    gate, up, _ = samples(64, mx.float32)
    with host_gpu(), pytest.warns(RuntimeWarning, match=fault):
        d_gate = mx.compile(mx.grad(lambda gate, up: swiglu(gate, up).sum()))(gate, up)
    expected = exact_gate("silu", gate, up, mx.ones(64))["d_gate"]
    assert_close({"d_gate": to_numpy(d_gate)}, {"d_gate": expected}, 1e-5)


@each_dtype(*DTYPES)
@each_activation
def test_the_trial_passes_a_kernel_from_inside_a_compiled_gradient(activation, dtype):
    verdicts = []

    def loss(x):
        verdicts.append(kernel_backend(ACTIVATIONS[activation], dtype))
        return x.sum()

    with host_gpu():
        mx.compile(mx.grad(loss))(mx.ones(3))
    assert verdicts == ["metal"]


@pytest.mark.skipif(not mx.is_available(mx.gpu), reason="needs a GPU")
@each_dtype(*DTYPES)
@each_activation
def test_the_kernels_pass_their_trial_on_this_gpu(activation, dtype):
    with on("gpu"):
        assert kernel_backend(ACTIVATIONS[activation], dtype) in BACKENDS
