"""Layouts are judged by output, on square weights: a round trip cannot see gate and up swapped."""

import importlib
import importlib.util
import json
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

from swiglu_mlx import SwiGLU
from swiglu_mlx.weights import LAYOUTS, Layout

D = 8
GATE, UP, DOWN = [[1.0]], [[2.0]], [[1.0]]
# Written out again, so that a slip in the package's table cannot cancel itself.
SCALAR_CHECKPOINTS = {
    "hf": {"gate_proj": GATE, "up_proj": UP, "down_proj": DOWN},
    "meta": {"w1": GATE, "w3": UP, "w2": DOWN},
    "phi3": {"gate_up_proj": GATE + UP, "down_proj": DOWN},
    "xformers": {"w12": GATE + UP, "w3": DOWN},
    "xformers_unpacked": {"w1": GATE, "w2": UP, "w3": DOWN},
    "dinov2": {"weights_in": GATE + UP, "weights_out": DOWN},
    "timm": {"fc1_g": GATE, "fc1_x": UP, "fc2": DOWN},
    "timm_packed": {"fc1": GATE + UP, "fc2": DOWN},
    "t5": {"wi_0": GATE, "wi_1": UP, "wo": DOWN},
    "modernbert": {"Wi": GATE + UP, "Wo": DOWN},
    "gguf": {"ffn_gate": GATE, "ffn_up": UP, "ffn_down": DOWN},
    "megatron": {"linear_fc1": GATE + UP, "linear_fc2": DOWN},
    "qwen1": {"w2": GATE, "w1": UP, "c_proj": DOWN},
    "ignis": {"gate": GATE, "up": UP, "down": DOWN},
}
FUSED = partial(Layout, "gate_up_proj", "gate_up_proj", "down_proj")


def scalar_checkpoint(name):
    return {f"{key}.weight": mx.array(rows) for key, rows in SCALAR_CHECKPOINTS[name].items()}


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=D**-0.5)
    return module.eval()


def assert_same_output(layer, forward):
    x = np.random.default_rng(0).normal(size=(5, D)).astype(np.float32) * 2
    expected = forward(torch.from_numpy(x)).detach().numpy()
    # Tight enough to tell the two GELUs apart.
    np.testing.assert_allclose(layer(mx.array(x)), expected, atol=5e-6 * abs(expected).max())


def assert_interchangeable(module, layout, **options):
    """The layer computes what ``module`` does, and ``module`` can take the layer's weights."""
    layer = SwiGLU.from_state_dict(randomized(module).state_dict(), layout, **options)
    assert (layer.dims, layer.hidden_dims) == (D, D)
    assert_same_output(layer, module)
    layer.apply(lambda array: array[::-1])
    saved = layer.state_dict(layout)
    module.load_state_dict({key: torch.tensor(np.array(value)) for key, value in saved.items()})
    assert_same_output(layer, module)


@pytest.fixture
def timm_mlp(monkeypatch):
    """timm's own layers/mlp.py, without the package's __init__, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None:
        pytest.skip("timm is not installed: pip install --no-deps timm")
    package = ModuleType("timm_layers")
    package.__path__ = [str(Path(spec.origin).parent / "layers")]
    monkeypatch.setitem(sys.modules, "timm_layers", package)
    return importlib.import_module("timm_layers.mlp")


@pytest.mark.parametrize("name", LAYOUTS)
def test_gate_one_and_up_two_are_not_swapped(name):
    expected = {"t5": 1.68238, "modernbert": 1.68269}.get(name, 1.46212)
    weights = scalar_checkpoint(name)
    built = SwiGLU.from_state_dict(weights, name)
    loaded = SwiGLU(1, 1, activation=built.settings.activation).load_state_dict(weights, name)
    for layer in (built, loaded):
        assert layer(mx.ones(1)).item() == pytest.approx(expected, abs=1e-5)
        assert layer.up_proj.weight.tolist() == UP
        saved = {key: value.tolist() for key, value in layer.state_dict(name).items()}
        assert saved == {key: value.tolist() for key, value in weights.items()}


@pytest.mark.parametrize(
    ("layout", "family", "module", "config", "settings"),
    [
        ("hf", "llama", "LlamaMLP", "LlamaConfig", {}),
        ("hf", "llama", "LlamaMLP", "LlamaConfig", {"mlp_bias": True}),
        ("meta", "lfm2", "Lfm2MLP", "Lfm2Config", {"block_auto_adjust_ff_dim": False}),
        ("phi3", "phi3", "Phi3MLP", "Phi3Config", {}),
        ("modernbert", "modernbert", "ModernBertMLP", "ModernBertConfig", {"mlp_bias": True}),
    ],
)
def test_matches_transformers(layout, family, module, config, settings):
    sizes = {"hidden_size": D, "intermediate_size": D, "num_attention_heads": 1}
    config = getattr(transformers, config)(**sizes, **settings)
    assert_interchangeable(getattr(modeling(family), module)(config), layout)


def test_matches_t5():
    config = transformers.T5Config(d_model=D, d_ff=D, feed_forward_proj="gated-gelu")
    assert_interchangeable(modeling("t5").T5DenseGatedActDense(config), "t5")


def test_matches_dinov2_from_its_saved_folder(tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=D, num_attention_heads=1, num_hidden_layers=1, mlp_ratio=1, use_swiglu_ffn=True
    )
    model = randomized(transformers.Dinov2Model(config))
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["hidden_act"] == "gelu"  # misleading
    layer = SwiGLU.from_state_dict(tmp_path, "dinov2", "encoder.layer.0.mlp")
    assert layer.hidden_dims == D
    assert_same_output(layer, model.encoder.layer[0].mlp)


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_matches_a_sharded_folder_with_the_activation_of_its_config(family, tmp_path):
    sizes = {"hidden_size": D, "intermediate_size": D, "head_dim": D, "vocab_size": D}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, **counts)
    model = randomized(getattr(transformers, f"{family}ForCausalLM")(config))
    model.save_pretrained(tmp_path, max_shard_size=600)
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    layer = SwiGLU.from_state_dict(tmp_path, prefix="model.layers.1.mlp")
    assert_same_output(layer, model.model.layers[1].mlp)


def test_matches_qwen1_in_mlx_lm():
    from mlx_lm.models import qwen

    mx.random.seed(0)
    module = qwen.MLP(qwen.ModelArgs("qwen", hidden_size=D, intermediate_size=2 * D))
    x = mx.random.normal((5, D))
    layer = SwiGLU.from_state_dict(module.parameters(), "qwen1")
    np.testing.assert_allclose(layer(x), module(x), atol=1e-6)


@pytest.mark.parametrize("bias", [True, False, (True, False), (False, True)])
@pytest.mark.parametrize(
    ("layout", "module"), [("timm", "SwiGLU"), ("timm_packed", "SwiGLUPacked")]
)
def test_matches_timm(timm_mlp, layout, module, bias):
    width = D if layout == "timm" else 2 * D
    assert_interchangeable(getattr(timm_mlp, module)(D, width, bias=bias), layout)


def test_up_first_matches_timms_glu(timm_mlp):
    layout = Layout("fc1", "fc1", "fc2", up_first=True, activation="sigmoid")
    assert_interchangeable(timm_mlp.GluMlp(D, 2 * D), layout)


def test_timms_inner_norm_is_refused(timm_mlp):
    weights = timm_mlp.SwiGLU(D, norm_layer=torch.nn.LayerNorm).state_dict()
    with pytest.raises(ValueError, match=r"Unexpected: norm.bias, norm.weight.\n.*inner norm"):
        SwiGLU.from_state_dict(weights, "timm")


def test_up_first_matches_phi4_audio_without_its_norm():
    config = transformers.Phi4MultimodalAudioConfig(
        hidden_size=D, intermediate_size=D, num_attention_heads=1, nemo_conv_channels=D
    )
    module = randomized(modeling("phi4_multimodal").Phi4MultimodalAudioMLP(config))
    layout = FUSED(up_first=True, ignore=("layer_norm.*",))
    layer = SwiGLU.from_state_dict(module.state_dict(), layout)
    module.layer_norm = torch.nn.Identity()
    assert_same_output(layer, module)


def test_interleaved_and_transposed_matches_a_gpt_oss_expert():
    config = transformers.GptOssConfig(hidden_size=D, intermediate_size=D, num_local_experts=2)
    experts = randomized(modeling("gpt_oss").GptOssExperts(config))
    weights = {}
    for name in ("gate_up_proj", "down_proj"):
        weights[f"{name}.weight"] = getattr(experts, name)[1]
        weights[f"{name}.bias"] = getattr(experts, f"{name}_bias")[1]
    layout = FUSED(interleaved=True, transposed=True, activation="gpt_oss")
    layer = SwiGLU.from_state_dict(weights, layout)
    assert_same_output(layer, lambda x: experts(x, torch.ones(5, 1).long(), torch.ones(5, 1)))


def test_transposed_matches_deepj_forward_and_backward():
    case = json.loads((Path(__file__).parents[1] / "data" / "deepj_layer.json").read_text())
    keys = [f"{name}.{field}" for name in ("gate", "up", "down") for field in ("weight", "bias")]
    layout = Layout("gate", "up", "down", transposed=True)
    weights = dict(zip(keys, map(mx.array, case["parameters"]), strict=True))
    layer, x = SwiGLU.from_state_dict(weights, layout), mx.array(case["x"])
    d_x, grads = layer.backward(x, mx.array(case["d_out"]))
    np.testing.assert_allclose(layer(x), case["out"], atol=1e-6)
    np.testing.assert_allclose(d_x, case["d_x"], atol=1e-6)
    saved = layer.update(grads).state_dict(layout)
    for key, expected in zip(keys, case["gradients"], strict=True):
        np.testing.assert_allclose(saved[key], np.float32(expected), atol=1e-5, strict=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, [1, 2, 3, 4]),
        ({"up_first": True}, [3, 4, 1, 2]),
        ({"interleaved": True}, [1, 3, 2, 4]),
        ({"interleaved": True, "up_first": True}, [3, 1, 4, 2]),
    ],
)
def test_fused_rows_are_written_and_read_in_the_stated_order(options, order, transposed):
    layer, layout = SwiGLU(1, 2, bias=True), FUSED(**options, transposed=transposed)
    for linear, rows in ((layer.gate_proj, [1.0, 2.0]), (layer.up_proj, [3.0, 4.0])):
        linear.weight, linear.bias = mx.array(rows)[:, None], mx.array(rows)
    saved = layer.state_dict(layout)
    assert saved["gate_up_proj.weight"].shape == ((1, 4) if transposed else (4, 1))
    for field in ("weight", "bias"):
        assert saved[f"gate_up_proj.{field}"].flatten().tolist() == order
    loaded = SwiGLU.from_state_dict(saved, layout)
    assert loaded.gate_proj.weight.tolist() == [[1], [2]]
    assert loaded.up_proj.bias.tolist() == [3, 4]


def test_another_activation_than_the_layouts_must_be_asked_for():
    weights, layer = scalar_checkpoint("t5"), SwiGLU(1, 1)
    with pytest.raises(ValueError, match=r"activation='gelu_tanh'.*one with 'silu'") as caught:
        layer.load_state_dict(weights, "t5")
    offered = Layout("wi_0", "wi_1", "wo", activation="silu")
    assert f"layout={offered}" in str(caught.value)
    layer.load_state_dict(weights, offered)
    for asked in (layer, SwiGLU.from_state_dict(weights, "t5", activation="silu")):
        assert asked(mx.ones(1)).item() == pytest.approx(1.46212, abs=1e-5)


def test_a_layout_that_implies_no_activation_loads_into_any_layer():
    layer = SwiGLU(1, 1, activation="relu").load_state_dict(scalar_checkpoint("hf"))
    assert layer(mx.ones(1)).item() == 2


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (("a", "b", "a"), {}, "another for down"),
        (("a", None, "c"), {}, "names for gate and up"),
        (("a", "b", "c"), {"up_first": True}, "describe a fused"),
        (("a", "b", "c"), {"interleaved": True}, "describe a fused"),
        (("a", "b", "c"), {"transposed": "yes"}, "True or False"),
        (("a", "b", "c"), {"activation": "swish"}, "one of silu"),
        (("a", "b", "c"), {"ignore": "norm.*"}, "tuple of strings"),
    ],
)
def test_a_contradictory_layout_is_refused(names, options, message):
    with pytest.raises(ValueError, match=message):
        Layout(*names, **options)
