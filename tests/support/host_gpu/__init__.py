"""Drive the GPU route on the CPU: our launch code and kernel text, with the host's compiler.

This is not Apple's compiler or NVIDIA's, and it shows nothing about speed.
"""

import ctypes
import math
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import numpy as np

from swiglu_mlx import device
from swiglu_mlx.gate import kernels
from tests.support.host_gpu.compilers import runner
from tests.support.host_gpu.sources import source_of

BACKENDS = ["metal", "cuda"]
MARGIN = 2**14  # bytes on either side of a buffer, which no kernel may touch
UNWRITTEN = 0xFF  # NaN in every floating dtype


@contextmanager
def host_gpu(backend="metal"):
    """Inside, the layer takes its GPU route. Yields a list that gains each launch's name.

    Kernels run as they are called, so their inputs must have values: for ``mx.vmap`` and
    ``mx.compile``, see ``with_real_kernel_nodes``.
    """
    launches = []

    def make(**spec):
        def launch(**call):
            launches.append(spec["name"])
            return _run_whole_grid(backend, spec, call)

        return launch

    with _gpu_route(backend), mock.patch.object(mx.fast, f"{backend}_kernel", make):
        yield launches


def with_real_kernel_nodes(fn):
    """Call ``fn`` with MLX's own Metal kernel nodes in its graphs, which it must not evaluate.

    They have no vjp, jvp or vmap rule, so a transform that reaches one raises, as on a Mac.
    """
    results = []

    def exported(x):  # without Metal, MLX makes these nodes only while it exports
        results.append(fn())
        return x + 1

    with _gpu_route("metal"), mock.patch.object(kernels, "passes_trial", return_value=True):
        mx.export_function(lambda _: None, exported, mx.zeros(1))
    return results[0]


@contextmanager
def _gpu_route(backend):
    caches = kernels._build, kernels.passes_trial
    try:
        for cached in caches:
            cached.cache_clear()
        with mx.stream(mx.cpu), mock.patch.object(device, "gpu_backend", return_value=backend):
            yield
    finally:
        for cached in caches:
            cached.cache_clear()


class Buffer:
    """An array's bytes between two margins, placed as if they began at element ``start``."""

    def __init__(self, shape, dtype, start=0):
        self.shape, self.dtype = shape, dtype
        self.memory = np.full(math.prod(shape) * dtype.size + 2 * MARGIN, UNWRITTEN, np.uint8)
        self.address = self.memory.ctypes.data + MARGIN - start * dtype.size

    @classmethod
    def holding(cls, array, start=0):
        buffer = cls(array.shape, array.dtype, start)
        buffer.memory[MARGIN:-MARGIN] = np.array(mx.contiguous(array.flatten()).view(mx.uint8))
        return buffer

    def read(self):
        margins = np.concatenate([self.memory[:MARGIN], self.memory[-MARGIN:]])
        assert (margins == UNWRITTEN).all(), "the kernel wrote out of bounds"
        return mx.array(self.memory[MARGIN:-MARGIN]).view(self.dtype).reshape(self.shape)


def run_rows(backend, spec, call, buffers, rows):
    """Run the threads of some rows of a launch's grid."""
    run = runner(source_of(backend, spec, call))
    (width, height, depth), (group, *flat) = call["grid"], call["threadgroup"]
    assert max(width, height) < 2**31
    assert [depth, *flat] == [1, 1, 1]
    block = min(group, width)
    if backend == "cuda":  # runs whole blocks, where Metal trims the last
        width = -(-width // group) * block
    addresses = (ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers))
    for row in rows:
        run(addresses, width, row, block)


def _inside_a_vjp_rule(fn):
    """``fn()``, where evaluating an array leaves its graph for the transforms still under way."""
    results = []
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda _, d_x, __: results.append(fn()) or d_x)
    mx.grad(identity)(mx.array(0.0))
    return results[0]


def _run_whole_grid(backend, spec, call):
    inputs = _inside_a_vjp_rule(lambda: [Buffer.holding(array) for array in call["inputs"]])
    outputs = list(map(Buffer, call["output_shapes"], call["output_dtypes"]))
    run_rows(backend, spec, call, inputs + outputs, range(call["grid"][1]))
    return [buffer.read() for buffer in outputs]
