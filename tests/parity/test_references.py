"""The references as a user calls them: built from sizes, and loaded from the layer."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from reference import numpy_mlp, torch_mlp
from swiglu_mlx import SwiGLU
from tests.support.compare import assert_close
from tests.support.parity import each_dtype, flat, on

X, D_OUT = np.random.default_rng(0).standard_normal((2, 5, 64), np.float32)
each_reference = pytest.mark.parametrize("module", [numpy_mlp, torch_mlp], ids=["numpy", "torch"])


def results(twin):
    if isinstance(twin, numpy_mlp.SwiGLU):
        d_x, grads = twin.backward(X, D_OUT)
        return {"out": twin(X), "d_x": d_x, **grads}
    x = torch.tensor(X, requires_grad=True)
    out = twin(x)
    out.backward(torch.tensor(D_OUT))
    grads = {name: param.grad.numpy() for name, param in twin.named_parameters()}
    return {"out": out.detach().numpy(), "d_x": x.grad.numpy(), **grads}


@each_reference
@each_dtype(mx.float32, mx.bfloat16)
@pytest.mark.parametrize("bits", [None, 3, 4])
def test_a_loaded_reference_gives_the_layers_results(module, dtype, bits):
    mlp, twin = (kind(64, 96, True, activation="gelu") for kind in (SwiGLU, module.SwiGLU))
    mlp.set_dtype(dtype)
    if bits:
        nn.quantize(mlp, 32, bits)
    twin.load_state_dict(mlp.state_dict())

    mlp.set_dtype(mx.float32)
    with on("cpu"):
        d_x, grads = mlp.backward(mx.array(X), mx.array(D_OUT))
        expected = flat({"out": mlp(mx.array(X)), "d_x": d_x, **grads})
    found = results(twin)
    assert_close({name: found[name] for name in expected}, expected)


@each_reference
@pytest.mark.parametrize("dims", [1, 96, 97, 200])
def test_the_default_hidden_width_is_the_layers(module, dims):
    mlp = SwiGLU(dims).load_state_dict(module.SwiGLU(dims).state_dict())
    assert mlp.hidden_dims == SwiGLU(dims).hidden_dims


@each_reference
@pytest.mark.parametrize("other", [(64, 128), (64, 96, True)], ids=["wider", "biased"])
def test_another_layers_weights_are_refused(module, other):
    with pytest.raises((ValueError, RuntimeError), match="up_proj"):
        module.SwiGLU(64, 96).load_state_dict(SwiGLU(*other).state_dict())


@each_reference
def test_a_quantization_that_it_cannot_decode_is_refused(module):
    mlp = SwiGLU(64, 96)
    nn.quantize(mlp, mode="mxfp4")
    with pytest.raises(ValueError, match="only affine"):
        module.SwiGLU(64, 96).load_state_dict(mlp.state_dict())


@each_reference
def test_sizes_in_place_of_parameters_point_to_swiglu(module):
    with pytest.raises(TypeError, match="use SwiGLU"):
        module.GatedMLP(96, 256)
