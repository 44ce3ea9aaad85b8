"""Seeded layers and inputs, each implementation's results on them, and how error is judged.

Results are a dict of float64 arrays: "out", "d_x", and a gradient for each trainable parameter.
"""

import math
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear

from reference import numpy_activations, numpy_mlp, torch_mlp
from swiglu_mlx import SwiGLU
from swiglu_mlx.transforms.trees import arrays_in, with_arrays
from tests.support.compare import assert_close, error_of, rms_error, to_numpy
from tests.support.host_gpu import host_gpu
from tests.support.host_gpu.products import gpu_products
from tests.support.layers import MODES

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
LORA_SCALE = 2.0
TOLERANCE = {mx.float64: 1e-12, mx.float32: 1e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}
HALVES = [mx.float16, mx.bfloat16]
DEVICES = ["cpu", "gpu"] if mx.is_available(mx.gpu) else ["cpu"]
ROUTES = [*DEVICES, "host-metal"]

each_route = pytest.mark.parametrize("route", ROUTES)
each_mode = pytest.mark.parametrize("mode", MODES)
each_activation = pytest.mark.parametrize("activation", torch_mlp.ACTIVATIONS)


def each_dtype(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).split(".")[-1])


def in_mode(mode, tokens):
    """The options of a mode, with three tiles for ``recompute``. More would only take longer."""
    return {"recompute": True, "tile_tokens": 1 + tokens // 3} if mode == "recompute" else {}


@contextmanager
def on(route):
    """Run on "cpu" or "gpu", or with the kernels on the host: "host-metal" or "host-cuda"."""
    if route == "gpu":
        with mx.stream(mx.gpu):
            yield
        return
    mx.disable_compile()  # on the CPU, each fused kernel would cost a run of g++
    try:
        if route == "cpu":
            with mx.stream(mx.cpu):
                yield
        else:
            with host_gpu(route.removeprefix("host-")), gpu_products():
                yield
    finally:
        mx.enable_compile()


def normal(rng, shape, dtype, scale=1.0):
    values = scale * rng.standard_normal(shape)
    return mx.array(values, mx.float64 if dtype == mx.float64 else mx.float32).astype(dtype)


def inputs(shape, dtype, scale=1.0, seed=1):
    """An ``x`` and a ``d_out``."""
    rng = np.random.default_rng(seed)
    return normal(rng, shape, dtype, scale), normal(rng, shape, dtype)


def make_layer(dims, hidden, dtype, bias=False, **options):
    """``options`` are those of ``SwiGLU`` and those of ``fill``."""
    names = options.keys() & {"activation", "recompute", "tile_tokens"}
    settings = {name: options.pop(name) for name in names}
    return fill(SwiGLU(dims, hidden, bias, **settings), dtype, **options)


def fill(mlp, dtype, *, bits=None, rank=None, dora=False, dropout=0.0, update=0.5, seed=0):
    """Draw weights that keep values near 1; then quantize, and add non-zero float32 adapters.

    ``update`` is the size of an adapter's output, over the size of its base's.
    """
    rng = np.random.default_rng(seed)
    for name in PROJECTIONS:
        layer = mlp[name]
        fan_in = layer.weight.shape[-1]
        layer.weight = normal(rng, layer.weight.shape, dtype, 1 / math.sqrt(fan_in))
        if "bias" in layer:
            layer.bias = normal(rng, layer.bias.shape, dtype, 0.5)
        adapter = LoRASwitchLinear if isinstance(layer, SwitchLinear) else LoRALinear
        if bits:
            layer = layer.to_quantized(group_size=32, bits=bits)
        if rank:
            layer = (DoRALinear if dora else adapter).from_base(
                layer.freeze(), r=rank, dropout=dropout, scale=LORA_SCALE
            )
            wide, b_scale = mx.result_type(dtype, mx.float32), update / LORA_SCALE / math.sqrt(rank)
            layer.lora_a = normal(rng, layer.lora_a.shape, wide, 1 / math.sqrt(fan_in))
            layer.lora_b = normal(rng, layer.lora_b.shape, wide, b_scale)
        mlp[name] = layer
    return mlp


def flat(tree):
    """A tree of MLX arrays under the references' names."""
    return {name.replace(".linear.", "."): to_numpy(array) for name, array in tree_flatten(tree)}


def mlx_results(mlp, x, d_out, call=None):
    """Differentiate ``call(mlp, x)``, by default ``mlp(x)``, and check each gradient's dtype."""
    params = mlp.trainable_parameters()

    def forward(x, *arrays):
        twin = with_arrays(mlp, arrays_in(mlp)).update(with_arrays(params, arrays))
        return call(twin, x) if call else twin(x)

    primals = [x, *arrays_in(params)]
    [out], grads = mx.vjp(forward, primals, [d_out])
    assert [array.dtype for array in (out, *grads)] == [a.dtype for a in (d_out, *primals)]
    return flat({"out": out, "d_x": grads[0], **with_arrays(params, grads[1:])})


def _plain_gpt_oss(gate, up):
    gate = mx.minimum(gate, 7)
    return gate * mx.sigmoid(1.702 * gate) * (mx.clip(up, -7, 7) + 1)


PLAIN_GATES = {
    "silu": lambda gate, up: nn.silu(gate) * up,
    "gelu": lambda gate, up: nn.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: nn.gelu_approx(gate) * up,
    "relu": lambda gate, up: nn.relu(gate) * up,
    "sigmoid": lambda gate, up: mx.sigmoid(gate) * up,
    "gpt_oss": _plain_gpt_oss,
}


def plain(mlp, x):
    """What MLX's own ops and autodiff make of the same children."""
    return mlp.down_proj(PLAIN_GATES[mlp.settings.activation](mlp.gate_proj(x), mlp.up_proj(x)))


def numpy_twin(mlp, activation=None, masks=None):
    activation = activation or mlp.settings.activation
    params = flat(mlp.parameters()) | flat(masks or {})
    return numpy_mlp.GatedMLP(params, activation, LORA_SCALE, flat(mlp.trainable_parameters()))


def torch_twin(mlp, **options):
    twin = numpy_twin(mlp, **options)
    params = tree_map(torch.from_numpy, twin.params)
    return torch_mlp.GatedMLP(params, twin.activation, twin.lora_scale, twin.trainable)


def numpy_results(mlp, x, d_out, indices=None, projection=None, **options):
    """Of the whole MLP, of its experts ``indices``, or of the one ``projection`` so named."""
    twin, x = numpy_twin(mlp, **options), to_numpy(x)
    if projection:
        out, backward = twin.project(projection, x)
    elif indices is None:
        out, backward = twin.vjp(x)
    else:
        out, backward = numpy_mlp.experts_vjp(twin, x, to_numpy(indices))
    d_x, grads = backward(to_numpy(d_out))
    return {"out": out, "d_x": d_x, **grads}


def torch_results(mlp, x, d_out, indices=None, projection=None, **options):
    twin, x = torch_twin(mlp, **options), torch.tensor(to_numpy(x), requires_grad=True)
    if projection:
        out = getattr(twin, projection).project(x, LORA_SCALE)
    elif indices is None:
        out = twin(x)
    else:
        out = twin.routed(x, torch.tensor(indices.tolist()))
    out.backward(torch.tensor(to_numpy(d_out)))
    grads = {name: p.grad.numpy() for name, p in twin.named_parameters() if p.requires_grad}
    return {"out": out.detach().numpy(), "d_x": x.grad.numpy(), **grads}


def exact_gate(activation, *arrays):
    value, partials = numpy_activations.ACTIVATIONS[activation]
    gate, up, d_h = map(to_numpy, arrays)
    dh_dgate, dh_dup = partials(gate, up)
    return {"h": value(gate, up), "d_gate": d_h * dh_dgate, "d_up": d_h * dh_dup}


def reference_results(mlp, x, d_out, **options):
    """NumPy's results and PyTorch's, in float64 on the same values. They must agree."""
    references = [results(mlp, x, d_out, **options) for results in (numpy_results, torch_results)]
    assert_close(*references, TOLERANCE[mx.float64])
    return references


def assert_parity(mlp, x, d_out, tolerance=None, *, call=None, references=None, record=None):
    """MLX's results match both references, which are the whole MLP's unless given. Returns them."""
    tolerance = tolerance or TOLERANCE[x.dtype]
    found = mlx_results(mlp, x, d_out, call)
    references = references or reference_results(mlp, x, d_out)
    if record:
        errors = [error for expected in references for error in _worst_errors(found, expected)]
        record(x.dtype, tolerance, errors)
    for expected in references:
        assert_close(found, expected, tolerance)
    return found


def _worst_errors(found, expected):
    """The error of the output, and the largest error of any gradient."""
    errors = {name: error_of(found[name], values) for name, values in expected.items()}
    return float(errors.pop("out")), float(np.max(list(errors.values())))


def relative_errors(found, expected):
    return {name: rms_error(found[name], values) for name, values in expected.items()}
