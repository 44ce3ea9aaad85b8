"""Arrays, files and folders as users hold them."""

import json
import pickle
from types import MappingProxyType

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from swiglu_mlx import SwiGLU

INDEX = "model.safetensors.index.json"
SAVERS = {
    ".safetensors": mx.save_safetensors,
    ".npz": lambda path, weights: mx.savez(path, **weights),
    ".gguf": mx.save_gguf,
}


def checkpoint(seed=0, layout="hf", prefix="", dims=4, hidden=6):
    return SwiGLU(dims, hidden, bias=True, key=mx.random.key(seed)).state_dict(layout, prefix)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape), key
        assert bytes(actual[key]) == bytes(value), key


def write_shards(folder, layers=3, **sizes):
    files = {}
    for i in range(layers):
        shard = checkpoint(i, prefix=f"layers.{i}", **sizes)
        mx.save_safetensors(folder / f"model-{i}.safetensors", shard)
        files |= dict.fromkeys(shard, f"model-{i}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_pytorch_parameters_keep_every_bit(dtype):
    # Any bit pattern, NaNs among them, in transposed views that require grad.
    bits = torch.randint(256, (3, 8, 64), generator=torch.manual_seed(0), dtype=torch.uint8)
    gate, up, down = bits.view(getattr(torch, dtype))
    views = {"gate_up_proj.weight": torch.cat([gate, up], 1).T, "down_proj.weight": down}
    layer = SwiGLU.from_state_dict({k: torch.nn.Parameter(v) for k, v in views.items()}, "phi3")
    for key, saved in layer.state_dict("phi3").items():
        assert saved.dtype == getattr(mx, dtype)
        assert bytes(saved) == views[key].contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    "held",
    [
        lambda a: a,
        np.asfortranarray,
        lambda a: a[::-1, ::-1],
        lambda a: np.broadcast_to(a[:1], a.shape),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.float16),
    ],
    ids=["float64", "fortran", "reversed", "broadcast", "big-endian", "float16"],
)
def test_numpy_arrays_keep_their_values_and_dtype(held):
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": held(rng.normal(size=(4, 4))) for name in ("w1", "w2", "w3")}
    for key, saved in SwiGLU.from_state_dict(weights, "meta").state_dict("meta").items():
        assert np.array(saved).dtype.name == weights[key].dtype.name
        np.testing.assert_array_equal(saved, weights[key])


@pytest.mark.parametrize("convert", [mx.array, np.array, lambda a: torch.tensor(np.array(a))])
def test_changing_the_source_or_a_state_dict_leaves_the_layer_alone(convert):
    weights = {key: convert(value) for key, value in checkpoint().items()}
    layers = SwiGLU.from_state_dict(weights), SwiGLU(4, 6, bias=True).load_state_dict(weights)
    for value in (*weights.values(), *layers[0].state_dict().values()):
        value[...] = 0
    for layer in layers:
        assert_identical(layer.state_dict(), checkpoint())


@pytest.mark.parametrize("prefix", ["layers.1", "layers.1."])
def test_a_prefix_picks_one_layer_with_or_without_its_dot(prefix):
    model = checkpoint(1, prefix=prefix) | checkpoint(10, prefix="layers.10") | {"note": "text"}
    layer = SwiGLU.from_state_dict(MappingProxyType(model), prefix=prefix)
    assert_identical(layer.state_dict(), checkpoint(1))


def test_an_mlx_models_nested_parameters_load():
    model = nn.Sequential(nn.RMSNorm(4), SwiGLU.from_state_dict(checkpoint()))
    layer = SwiGLU.from_state_dict(model.parameters(), prefix="layers.1")
    assert_identical(layer.state_dict(), checkpoint())


def test_loading_takes_each_dtype_and_keeps_the_mode_and_what_is_frozen():
    weights = checkpoint()
    weights["up_proj.weight"] = weights["up_proj.weight"].astype(mx.bfloat16)
    layer = SwiGLU(4, 6, bias=True).eval()
    layer.gate_proj.freeze()
    assert_identical(layer.load_state_dict(weights).state_dict(), weights)
    assert not layer.training
    assert not layer.gate_proj.trainable_parameters()


def test_options_reach_the_layer_and_subclasses_build_themselves():
    class Mine(SwiGLU):
        pass

    layer = Mine.from_state_dict(checkpoint(), recompute=True, tile_tokens=3)
    assert (type(layer), layer.settings.recompute, layer.settings.tile_tokens) == (Mine, True, 3)


@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
def test_building_gives_mlxs_own_modules_and_leaves_the_global_generator_alone(mode):
    source = SwiGLU(64, 64, bias=True, key=mx.random.key(0))
    if mode:
        source.up_proj = nn.QuantizedLinear(64, 64, mode=mode)
    mx.random.seed(0)
    expected = mx.random.normal((3,)).tolist()
    mx.random.seed(0)
    built = SwiGLU.from_state_dict(source.state_dict())
    assert mx.random.normal((3,)).tolist() == expected
    assert type(built.up_proj) is type(source.up_proj)
    assert vars(built.up_proj) == vars(source.up_proj)
    assert built.up_proj.keys() == source.up_proj.keys()


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_layer_outlives_its_file(suffix, tmp_path):
    path = tmp_path / f"weights{suffix}"
    SAVERS[suffix](path, checkpoint())
    layers = SwiGLU.from_state_dict(path), SwiGLU(4, 6, bias=True).load_state_dict(str(path))
    path.write_bytes(bytes(path.stat().st_size))  # in place, so that an open handle sees it
    for layer in layers:
        assert_identical(layer.state_dict(), checkpoint())


@pytest.mark.parametrize("source", ["indexed", "unindexed", "one file"])
def test_one_layer_costs_the_memory_of_one_layer(source, tmp_path):
    write_shards(tmp_path, dims=256, hidden=512)
    if source != "indexed":
        (tmp_path / INDEX).unlink()
    if source == "one file":
        shards = [mx.load(path) for path in tmp_path.iterdir()]
        mx.save_safetensors(tmp_path / "model.safetensors", shards[0] | shards[1] | shards[2])
        del shards
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    layer = SwiGLU.from_state_dict(tmp_path, prefix="layers.1")
    assert mx.get_peak_memory() - before < 1.1 * 4 * layer.num_parameters()
    assert_identical(layer.state_dict(), checkpoint(1, dims=256, hidden=512))


def test_only_the_shards_that_hold_the_layer_need_exist(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "model-0.safetensors").unlink()
    assert_identical(SwiGLU.from_state_dict(tmp_path, "hf", "layers.2").state_dict(), checkpoint(2))
    with pytest.raises(FileNotFoundError, match=r"model-0.safetensors"):
        SwiGLU.from_state_dict(tmp_path, prefix="layers.0")


def test_a_folder_of_links_loads_as_in_the_hugging_face_cache(tmp_path):
    mx.save_safetensors(tmp_path / "blob.safetensors", checkpoint())
    blob = (tmp_path / "blob.safetensors").rename(tmp_path / "0123abcd")
    (tmp_path / "weights.safetensors").symlink_to(blob)
    (tmp_path / "._weights.safetensors").write_bytes(b"Finder's notes")
    assert_identical(SwiGLU.from_state_dict(tmp_path).state_dict(), checkpoint())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_loads(encoding, tmp_path):
    write_shards(tmp_path)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text(), encoding)
    (tmp_path / "config.json").write_text('{\r\n"hidden_act": "relu"}', encoding)
    assert SwiGLU.from_state_dict(tmp_path, prefix="layers.0").settings.activation == "relu"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', "Cannot read .*index.json as JSON"),
        ("[]", "Expected a JSON object"),
        ("{}", "weight_map"),
        (json.dumps({"weight_map": dict.fromkeys(["w12.weight", "w3.weight"], 7)}), "weight_map"),
        (
            '{"weight_map": {"w12.weight": "model-0.safetensors", "w3.weight": "?"}}',
            "Expected w12.weight in .*model-0.safetensors",
        ),
    ],
)
def test_a_broken_index_is_named(text, message, tmp_path):
    write_shards(tmp_path, layers=1)
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=message):
        SwiGLU.from_state_dict(tmp_path, "xformers")


def test_a_key_in_two_files_is_ambiguous(tmp_path):
    for seed in range(2):
        mx.save_safetensors(tmp_path / f"step-{seed}.safetensors", checkpoint(seed))
    with pytest.raises(ValueError, match=r"again in step-1.safetensors"):
        SwiGLU.from_state_dict(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("suffix", SAVERS)
def test_a_truncated_file_is_named_and_changes_nothing(suffix, kept, tmp_path):
    path, before = tmp_path / f"weights{suffix}", checkpoint(1, dims=32, hidden=32)
    SAVERS[suffix](path, checkpoint(dims=32, hidden=32))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    layer = SwiGLU.from_state_dict(before)
    with pytest.raises(ValueError, match=f"weights{suffix}. It may be truncated"):
        layer.load_state_dict(path)
    assert_identical(layer.state_dict(), before)


def test_pickles_are_never_opened(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    path.write_bytes(pickle.dumps({key: np.array(value) for key, value in checkpoint().items()}))
    for source in (path, tmp_path):
        with pytest.raises((ValueError, FileNotFoundError), match="weights_only=True"):
            SwiGLU.from_state_dict(source)
