"""The gate as one GPU kernel per direction, from one text for Metal and CUDA."""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx

from ..transforms.trials import trial
from . import ops
from .activations import Activation

PER_THREAD = 4
LANES = 32  # neighbouring threads take neighbouring elements
GROUP = 256
GRID_WIDTH = 2**20  # a grid entry must fit 31 bits, so long arrays take several rows
# Metal passes smaller inputs in another address space, as a variant that the trial does not cover.
MIN_SIZE = 8

_DIALECTS = {
    "metal": """
#define EXP(x) metal::precise::exp(x)
""",
    "cuda": """
#define EXP(x) expf(x)
""",
}
_POSITION = {
    "metal": "size_t column = thread_position_in_grid.x, row = thread_position_in_grid.y;",
    "cuda": "size_t column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;",
}
_MACROS = """
#define SIGMOID(x) (1.0f / (1.0f + EXP(-(x))))
#define WITHIN(x, limit) ((x) > (limit) ? (limit) : (x) < -(limit) ? -(limit) : (x))
"""
# All loads come first: the compiler cannot move one past a store that might alias it.
_BODY = """
  {position}
  size_t worker = row * {GRID_WIDTH} + column, total = count[0];
  size_t first = worker / {LANES} * ({LANES} * {PER_THREAD}) + worker % {LANES};
  float gates[{PER_THREAD}], ups[{PER_THREAD}], d_hs[{PER_THREAD}];
  for (int n = 0; n < {PER_THREAD}; ++n) {{
    size_t i = first + n * {LANES};
    if (i >= total) break;
    gates[n] = float(gate[i]);
    ups[n] = float(up[i]);
    {load}
  }}
  for (int n = 0; n < {PER_THREAD}; ++n) {{
    size_t i = first + n * {LANES};
    if (i >= total) break;
    float g = gates[n], u = ups[n];
    {activation}
    hidden[i] = T(h);
    {store}
  }}
"""
_LOAD_BACKWARD = "d_hs[n] = float(d_hidden[i]);"
_STORE_BACKWARD = "d_gate[i] = T(d_hs[n] * dh_dg); d_up[i] = T(d_hs[n] * dh_du);"


@cache
def _build(backend: str, activation: Activation, backward: bool) -> Callable[..., list[mx.array]]:
    make: Any = mx.fast.metal_kernel if backend == "metal" else mx.fast.cuda_kernel
    return make(
        name=f"swiglu_{activation.name}_{'backward' if backward else 'forward'}",
        input_names=["count", "gate", "up"] + ["d_hidden"] * backward,
        output_names=["hidden"] + ["d_gate", "d_up"] * backward,
        header=_DIALECTS[backend] + _MACROS,
        source=_BODY.format(
            position=_POSITION[backend],
            activation=activation.kernel,
            load=_LOAD_BACKWARD * backward,
            store=_STORE_BACKWARD * backward,
            GRID_WIDTH=GRID_WIDTH,
            LANES=LANES,
            PER_THREAD=PER_THREAD,
        ),
    )


def launch(backend: str, activation: Activation, *inputs: mx.array) -> list[mx.array]:
    """``ops.plain`` in one pass over inputs of one shape and dtype."""
    gate, backward = inputs[0], len(inputs) == 3
    outputs = 3 if backward else 1
    threads = -(-gate.size // (LANES * PER_THREAD)) * LANES
    return _build(backend, activation, backward)(
        inputs=[mx.array([gate.size], mx.uint64), *inputs],
        template=[("T", gate.dtype)],
        grid=(min(threads, GRID_WIDTH), -(-threads // GRID_WIDTH), 1),
        threadgroup=(GROUP, 1, 1),
        output_shapes=[gate.shape] * outputs,
        output_dtypes=[gate.dtype] * outputs,
    )


@trial("The {0} kernel for {1.name} in {2} failed, so slower MLX ops stand in for it")
def passes_trial(backend: str, activation: Activation, dtype: mx.Dtype) -> bool:
    """Whether both kernels build, and agree with MLX ops."""
    ramp = mx.linspace(-9, 9, 3 * GROUP * PER_THREAD + 5)
    samples = [wave.astype(dtype) for wave in (ramp, 8 * mx.sin(5 * ramp), mx.cos(3 * ramp))]
    tolerance = max(4 * mx.finfo(dtype).eps, 1e-4)
    for inputs in (samples[:2], samples):
        found = mx.stack(launch(backend, activation, *inputs))
        expected = mx.stack(ops.plain(activation, *inputs))
        if not mx.allclose(found, expected, rtol=tolerance, atol=tolerance):
            return False
    return True
