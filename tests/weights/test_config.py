"""A config at hand is never ignored: the layer does what it says, or the error says what to do."""

import json
import re

import mlx.core as mx
import pytest

from swiglu_mlx import Layout, SwiGLU
from tests.weights.test_sources import SAVERS, checkpoint, write_shards
from tests.weights.test_strictness import assert_both_refuse

GEMMA = {"model_type": "gemma2", "hidden_activation": "gelu_pytorch_tanh"}
LLAVA = {"text_config": {"model_type": "llama"}, "vision_config": {"hidden_act": "gelu"}}


def with_config(folder, config, layout="hf", prefix=""):
    mx.save_safetensors(folder / "model.safetensors", checkpoint(0, layout, prefix))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def activation_of(*arguments, **options):
    return SwiGLU.from_state_dict(*arguments, **options).settings.activation


def assert_taken_for_gemma(path, prefix=""):
    assert activation_of(path, prefix=prefix) == "gelu_tanh"
    with pytest.raises(ValueError, match="activation='gelu_tanh'"):
        SwiGLU(4, 6, bias=True).load_state_dict(path, prefix=prefix)


@pytest.mark.parametrize(
    ("layout", "config", "activation"),
    [
        ("hf", {}, "silu"),
        ("hf", {"learning_rate": 0.1}, "silu"),
        ("hf", {"model_type": "lfm2"}, "silu"),
        ("hf", {"hidden_act": "swish"}, "silu"),
        ("hf", {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("hf", {"hidden_act": "relu", "hidden_activation": None}, "relu"),
        ("hf", {"activation_function": "gelu_new"}, "gelu_tanh"),
        ("hf", {"text_config": {"hidden_act": "silu"}}, "silu"),
        ("hf", {"model_type": "gpt_oss", "hidden_act": "silu", "swiglu_limit": 7.0}, "gpt_oss"),
        ("hf", {"hidden_act": "silu", "swiglu_alpha": 1.702, "swiglu_limit": 7.0}, "gpt_oss"),
        ("hf", {"hidden_act": "silu", "mlp_multipliers": [1.0, 1.0], "swiglu_limit": None}, "silu"),
        ("t5", {}, "gelu_tanh"),
        ("t5", {"dense_act_fn": "silu"}, "silu"),
        (Layout("w1", "w3", "w2", activation="relu"), {"hidden_act": "silu"}, "relu"),
    ],
)
def test_a_folders_config_gives_the_activation(layout, config, activation, tmp_path):
    assert activation_of(with_config(tmp_path, config, layout), layout) == activation


@pytest.mark.parametrize("config", [GEMMA, {"model_type": "gemma2"}, {"text_config": GEMMA}])
def test_gemma_is_never_taken_for_silu(config, tmp_path):
    assert_taken_for_gemma(with_config(tmp_path, config))


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_single_file_takes_the_config_beside_it(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(with_config(tmp_path, GEMMA))
    SAVERS[suffix](f"layer{suffix}", checkpoint())
    assert_taken_for_gemma(f"layer{suffix}")


def test_shards_take_the_config_together_or_alone(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(GEMMA))
    for path in (tmp_path, tmp_path / "model-1.safetensors"):
        assert_taken_for_gemma(path, "layers.1")


def test_links_lead_to_the_config_in_the_hugging_face_cache(tmp_path):
    blobs, snapshot, mine = folders = [tmp_path / name for name in ("blobs", "snapshot", "mine")]
    for folder in folders:
        folder.mkdir()
    for digest, file in enumerate(list(with_config(snapshot, GEMMA).iterdir())):
        file.rename(blobs / str(digest))
        file.symlink_to(f"../blobs/{digest}")
    (mine / "gemma.safetensors").symlink_to(snapshot / "model.safetensors")
    for path in (snapshot, snapshot / "model.safetensors", mine, mine / "gemma.safetensors"):
        assert_taken_for_gemma(path)


@pytest.mark.parametrize("file", ["", "model.safetensors"])
@pytest.mark.parametrize("text", [None, "", '{"hidden_act": ', "[]"], ids=repr)
def test_a_dangling_or_broken_config_asks_for_the_activation(text, file, tmp_path):
    config = with_config(tmp_path, {}) / "config.json"
    if text is None:
        config.unlink()
        config.symlink_to("deleted")
    else:
        config.write_text(text)
    assert_both_refuse(r"does not open.*config.json.*activation=", tmp_path / file)
    assert activation_of(tmp_path / file, activation="relu") == "relu"


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_act": "relu2"},
        {"model_type": "unheard_of"},
        {"model_type": "gemma", "hidden_act": "gelu"},
        {"text_config": {}, "vision_config": {"hidden_act": "gelu"}},
        LLAVA,
    ],
)
def test_an_unknown_or_ambiguous_activation_must_be_named(config, tmp_path):
    folder = with_config(tmp_path, config)
    with pytest.raises(ValueError, match=r"config.json.*Pass activation="):
        SwiGLU.from_state_dict(folder)
    assert activation_of(folder, activation="relu") == "relu"


def test_a_prefix_in_the_language_model_takes_the_text_config(tmp_path):
    prefix = "model.language_model.layers.0.mlp"
    assert activation_of(with_config(tmp_path, LLAVA, prefix=prefix), prefix=prefix) == "silu"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mlp_multipliers", [1.0, 0.2]),  # Falcon-H1
        ("activation_sparsity_pattern", [0.95, 0.0]),  # Gemma 3n
        ("swiglu_limit", 7.0),  # DeepSeek V4
        ("swiglu_limits_shared", [16.0, 0.0]),  # Step 3.5
        ("share_expert_swiglu_limit_list", [5, 0]),  # Bailing
        ("gegelu_limit", 20.0),  # Phi-3-small
        ("activation_situ_beta", 4.0),  # Kimi K3
        ("quantize_activations", True),  # mlx-lm
    ],
)
def test_a_step_that_the_layer_lacks_is_named_until_it_is_waived(key, value, nested, tmp_path):
    config, prefix = {"hidden_act": "silu", key: value}, "model.layers.0.mlp"
    folder = with_config(tmp_path, {"text_config": config} if nested else config, prefix=prefix)
    waived = Layout("gate_proj", "up_proj", "down_proj", ignore=(key,))
    assert_both_refuse(f"{key}.*{re.escape(f'layout={waived}')}", folder, "hf", prefix)
    with pytest.raises(ValueError, match=key):
        SwiGLU.from_state_dict(folder, prefix=prefix, activation="silu")
    assert activation_of(folder, waived, prefix) == "silu"


def test_gpt_oss_with_another_clamp_is_refused(tmp_path):
    with pytest.raises(ValueError, match="swiglu_limit"):
        SwiGLU.from_state_dict(with_config(tmp_path, {"model_type": "gpt_oss", "swiglu_limit": 9}))


def test_a_list_by_block_refuses_only_the_blocks_that_may_have_the_step(tmp_path):
    config = GEMMA | {"activation_sparsity_pattern": [0.95, 0.0]}
    assert_taken_for_gemma(with_config(tmp_path, config, prefix="layers.1.mlp"), "layers.1.mlp")
    for prefix in ("layers.0.mlp", "layers.2.mlp", "mlp"):
        with pytest.raises(ValueError, match="activation_sparsity_pattern"):
            SwiGLU.from_state_dict(with_config(tmp_path, config, prefix=prefix), prefix=prefix)
