"""Counts, not timings, of the compiled training step on the GPU route. They need no GPU."""

import mlx.core as mx
import pytest

from benchmarks import traffic
from benchmarks.workloads import Case, build_layer
from swiglu_mlx.backend import device
from swiglu_mlx.backend.trees import arrays_in, with_arrays
from swiglu_mlx.gate import kernels


def placeholder_kernel(backend, activation, *inputs):
    """One opaque operation that reads and writes what the kernel does."""
    outputs = inputs if len(inputs) == 3 else inputs[:1]
    return mx.depends(list(outputs), [inputs[1]])


@pytest.mark.parametrize("who", ["ours", "mlx-lm"])
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_traffic(record, benchmark, monkeypatch, kind, who):
    monkeypatch.setattr(device, "gpu_backend", lambda: "metal")
    monkeypatch.setattr(kernels, "passes_trial", lambda *_: True)
    monkeypatch.setattr(kernels, "launch", placeholder_kernel)
    case = Case(kind, "bfloat16", 2048, 2048, 8192)
    layer = build_layer(who, case)
    arrays, trainable = arrays_in(layer)
    inputs = [case.normal(case.tokens, case.dims) for _ in range(2)] + arrays

    @mx.compile
    def step(x, d_out, *arrays):
        def forward(x, *trained):
            fresh = iter(trained)
            swapped = [next(fresh) if t else a for a, t in zip(arrays, trainable, strict=True)]
            return with_arrays(layer, swapped)(x)

        trained = [array for array, t in zip(arrays, trainable, strict=True) if t]
        out, grads = mx.vjp(forward, [x, *trained], [d_out])
        return out + grads

    counts = traffic.count({f"in{i}": array for i, array in enumerate(inputs)}, step(*inputs))
    benchmark.group = "building the graph only"
    record(lambda: step(*inputs), once=True, table="traffic", case=case, who=who, **counts)
