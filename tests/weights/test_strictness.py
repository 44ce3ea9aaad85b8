"""What does not fit is refused with its cause, and nothing is dropped or half loaded."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear

from swiglu_mlx import SwiGLU
from swiglu_mlx.weights import Layout
from tests.weights.test_sources import assert_identical, checkpoint

FORMATS = [
    *({"group_size": 32, "bits": bits, "mode": "affine"} for bits in (2, 3, 4, 5, 6, 8)),
    {"group_size": 64, "bits": 4, "mode": "affine"},
    {"group_size": 128, "bits": 2, "mode": "affine"},
    {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    {"group_size": 16, "bits": 4, "mode": "nvfp4"},
    {"group_size": 32, "bits": 8, "mode": "mxfp8"},
]


def quantized(seed=0, **format):
    layer = SwiGLU(128, 256, bias=True, key=mx.random.key(seed))
    nn.quantize(layer, **format)
    return layer


def assert_refused(layer, message, *arguments, error=ValueError):
    before = layer.state_dict()
    with pytest.raises(error, match=message):
        layer.load_state_dict(*arguments)
    assert_identical(layer.state_dict(), before)


def assert_both_refuse(message, *arguments, error=ValueError):
    with pytest.raises(error, match=message):
        SwiGLU.from_state_dict(*arguments)
    assert_refused(SwiGLU(4, 6, bias=True), message, *arguments, error=error)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down_proj.weight": None}, "Missing: down_proj.weight"),
        ({"up_proj.bias": None}, "Missing: up_proj.bias"),
        ({"up_proj.biases": mx.ones(6)}, "Missing: up_proj.scales"),
        ({"up_proj.lora_a": mx.ones((4, 2))}, "Unexpected: up_proj.lora_a"),
        ({"up_proj.weight_scale_inv": mx.ones(1)}, "another library's quantization"),
        ({"up_proj.weight": mx.ones((5, 4))}, r"up_proj.weight of shape \(6, 4\).*\(5, 4\)"),
        ({"down_proj.weight": mx.ones((6, 4))}, r"down_proj.weight of shape \(4, 6\).*\(6, 4\)"),
        ({"down_proj.bias": mx.ones(1)}, r"down_proj.bias of shape \(4,\).*\(1,\)"),
        ({"gate_proj.weight": mx.ones((0, 4))}, "to be a matrix"),
        ({"gate_proj.weight": mx.ones((2, 6, 4))}, "Slice one expert"),
        ({"down_proj.weight": mx.ones((4, 6), mx.int8)}, "floating point.*int8"),
        ({"up_proj.weight": torch.ones(6, 4).to(torch.float8_e4m3fn)}, "up_proj.weight.*float8"),
        ({"up_proj.weight": torch.ones(6, 4, device="meta")}, "up_proj.weight.*meta tensor"),
    ],
)
def test_a_bad_entry_is_named(changes, message):
    weights = {key: value for key, value in (checkpoint() | changes).items() if value is not None}
    assert_both_refuse(message, weights)


@pytest.mark.parametrize(
    ("stored", "asked", "message"),
    [
        (("hf", ""), ("llama", ""), "one of hf, meta, phi3.*received 'llama'"),
        (("phi3", ""), ("hf", ""), "names fit layout='phi3'"),
        (("meta", ""), ("hf", ""), "names fit layout='meta' or 'xformers_unpacked'"),
        (("hf", "layers.0.mlp"), ("hf", ""), "This layout fits the prefixes 'layers.0.mlp.'"),
        (("hf", "layers.10"), ("hf", "layers.1"), "This layout fits the prefixes 'layers.10.'"),
        (("t5", "block.0"), ("hf", "mlp"), "layout='t5' fits the prefixes 'block.0.'"),
        ((Layout("a", "b", "c"), ""), ("hf", "mlp"), "No named layout fits.*a.bias"),
        (("meta", ""), ("xformers_unpacked", ""), "shapes fit layout='meta'"),
        (
            (Layout("gate", "up", "down", transposed=True), ""),
            ("ignis", ""),
            r"shapes fit layout=Layout\('gate', 'up', 'down', transposed=True\)",
        ),
    ],
)
def test_the_wrong_layout_or_prefix_is_told_what_would_fit(stored, asked, message):
    assert_both_refuse(message, checkpoint(0, *stored), *asked)


def test_a_whole_model_gets_a_short_error():
    model = {k: v for i in range(40) for k, v in checkpoint(prefix=f"layers.{i}").items()}
    with pytest.raises(ValueError, match=r"'layers.0.', 'layers.1.', 'layers.2.'.*34 more") as info:
        SwiGLU.from_state_dict(model)
    assert len(str(info.value)) < 600


def test_an_odd_fused_width_is_refused():
    weights = {"w12.weight": mx.ones((13, 4)), "w3.weight": mx.ones((4, 6))}
    assert_both_refuse("w12.weight.*an odd 13", weights, "xformers")


def test_arguments_of_the_wrong_kind_are_refused(tmp_path):
    assert_both_refuse("state_dict.*received Linear", torch.nn.Linear(1, 1), error=TypeError)
    listed = checkpoint() | {"up_proj.bias": [0.0] * 6}
    assert_both_refuse("up_proj.bias.*received list", listed, error=TypeError)
    assert_both_refuse("prefix to be a string", checkpoint(), "hf", 0, error=TypeError)
    assert_both_refuse("absent", tmp_path / "absent", error=FileNotFoundError)
    with pytest.raises(TypeError, match="no bias"):
        SwiGLU.from_state_dict(checkpoint(), bias=False)


def test_a_layer_of_other_sizes_or_biases_is_refused():
    assert_refused(SwiGLU(4, 8, bias=True), r"shape \(8, 4\), received \(6, 4\)", checkpoint())
    assert_refused(SwiGLU(4, 6), "Unexpected gate_proj.bias", checkpoint())
    assert_refused(SwiGLU(4, 6, bias=True), "Missing gate_proj.bias", SwiGLU(4, 6).state_dict())


@pytest.mark.parametrize("layout", ["hf", "phi3"])
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: "-".join(map(str, format.values())))
def test_quantized_weights_load_as_they_were_quantized(format, layout, tmp_path):
    source, path = quantized(**format), tmp_path / "model.safetensors"
    mx.save_safetensors(path, source.state_dict(layout))
    x = mx.random.normal((2, 128), key=mx.random.key(0))
    built = SwiGLU.from_state_dict(path, layout)
    for layer in (built, quantized(1, **format).load_state_dict(path, layout)):
        assert {name: getattr(layer.down_proj, name) for name in format} == format
        assert "weight" not in layer.down_proj.trainable_parameters()
        assert mx.array_equal(layer(x), source(x))


def test_each_projection_keeps_its_own_quantization():
    formats = {"gate_proj": {"group_size": 32, "bits": 6}, "down_proj": {"mode": "mxfp4"}}
    source = quantized(class_predicate=lambda path, _: formats.get(path, False))
    assert repr(SwiGLU.from_state_dict(source.state_dict())) == repr(source)
    with pytest.raises(ValueError, match="stored alike"):
        source.state_dict("phi3")


def test_a_layer_quantized_another_way_is_told_how():
    weights = quantized(group_size=32, bits=8).state_dict()
    how = r"nn.quantize\(layer, group_size=32, bits=8, mode='affine'\)"
    for layer in (SwiGLU(128, 256, bias=True), quantized(), quantized(mode="mxfp8")):
        assert_refused(layer, how, weights)
    assert_refused(quantized(), "then call nn.quantize", checkpoint(dims=128, hidden=256))


@pytest.mark.parametrize("lost", [("biases",), ("scales", "biases")])
def test_quantized_weights_without_their_data_are_refused(lost):
    weights = quantized().state_dict()
    for field in lost:
        del weights[f"down_proj.{field}"]
    assert_both_refuse("Expected down_proj", weights)


def test_quantized_weights_cannot_be_transposed():
    layout = Layout("gate_proj", "up_proj", "down_proj", transposed=True)
    assert_both_refuse("quantized", quantized().state_dict(), layout)
    with pytest.raises(ValueError, match="quantized"):
        quantized().state_dict(layout)


def test_fusing_never_changes_a_dtype():
    layer = SwiGLU(4, 6)
    layer.up_proj.set_dtype(mx.float16)
    with pytest.raises(ValueError, match=r"stored alike.*float16"):
        layer.state_dict("phi3")


@pytest.mark.parametrize("adapter", [LoRALinear, DoRALinear])
def test_adapters_are_refused_until_merged(adapter):
    layer = SwiGLU.from_state_dict(checkpoint())
    layer.up_proj = adapter.from_base(layer.up_proj, r=2)
    layer.up_proj.lora_b = mx.ones((2, 6))
    with pytest.raises(ValueError, match=rf"up_proj as {adapter.__name__}.*fuse\(\)"):
        layer.state_dict()
    with pytest.raises(ValueError, match="before you adapt"):
        layer.load_state_dict(checkpoint())
    expected = layer(mx.ones(4))
    layer.up_proj = layer.up_proj.fuse()
    assert mx.allclose(SwiGLU.from_state_dict(layer.state_dict())(mx.ones(4)), expected, atol=1e-4)


def test_a_parameter_that_no_layout_has_is_not_dropped():
    layer = SwiGLU(4, 6)
    layer.norm = nn.RMSNorm(6)
    with pytest.raises(ValueError, match=r"norm.weight"):
        layer.state_dict()
