"""One MLP of a trained model, against transformers, on the activations that it really meets."""

import mlx.core as mx
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from swiglu_mlx import SwiGLU
from tests.support.compare import assert_close, to_numpy
from tests.support.parity import (
    TOLERANCE,
    each_dtype,
    each_mode,
    each_route,
    in_mode,
    inputs,
    mlx_results,
    on,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 11
TEXT = "The gate decides how much of each feature passes, and the last matrix mixes what is left."


@pytest.fixture(scope="module")
def real():
    """The model's weights in MLX, an ``x`` and a ``d_out``, and the results of transformers."""
    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} is not cached and could not be downloaded: {error}")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mlp, seen = model.model.layers[LAYER].mlp, []
    with torch.no_grad(), mlp.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        model(**AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))

    x = seen[0].bfloat16().double().requires_grad_()  # exact in every dtype that is tested
    d_out = inputs(x.shape, mx.bfloat16)[1]
    out = mlp.double()(x)
    out.backward(torch.tensor(to_numpy(d_out)))
    expected = {"out": out.detach().numpy(), "d_x": x.grad.numpy()}
    expected |= {name: weight.grad.numpy() for name, weight in mlp.named_parameters()}
    return mx.load(f"{folder}/model.safetensors"), mx.array(x.detach().numpy()), d_out, expected


@each_mode
@each_dtype(mx.float32, mx.bfloat16)
@each_route
def test_a_real_mlp_matches_transformers_forward_and_backward(real, route, dtype, mode):
    weights, x, d_out, expected = real
    prefix = f"model.layers.{LAYER}.mlp."
    with on(route):
        mlp = SwiGLU.from_state_dict(weights, prefix=prefix, **in_mode(mode, x.shape[1]))
        mlp.set_dtype(dtype)
        found = mlx_results(mlp, x.astype(dtype), d_out.astype(dtype))
    assert_close(found, expected, TOLERANCE[dtype])
