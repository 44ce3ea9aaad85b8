"""GGUF files, written by llama.cpp's own package and judged by its decoders."""

import subprocess
import sys
import tracemalloc

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from swiglu_mlx import Layout, SwiGLU

WIDTH = 256  # the largest block
NAMES = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}
KEPT_QUANTIZED = {Type.Q4_0: 4, Type.Q4_1: 4, Type.Q8_0: 8}


def is_decoded(kind):
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def random_blocks(kind, seed=0, rows=WIDTH):
    """Random bytes, as the package cannot encode most types. Every value is of modest size."""
    size, length = gguf.GGML_QUANT_SIZES[kind]
    count = rows * WIDTH // size
    blocks = np.random.default_rng(seed).integers(256, size=(count, length), dtype=np.uint8)
    with np.errstate(all="ignore"):
        modest = blocks[(abs(gguf.dequantize(blocks, kind)) < 1000).all(axis=1)]
    return np.resize(modest, (rows, count * length // rows))


def write(path, tensors, architecture="llama", header=None, **options):
    """``tensors`` maps each name to an array, or to its blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (header or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def ones(block=0):
    return {f"blk.{block}.{name}.weight": np.ones((4, 4), np.float32) for name in NAMES.values()}


def load(path, block=0, **options):
    return SwiGLU.from_state_dict(path, "gguf", f"blk.{block}", **options)


def values_of(linear):
    if isinstance(linear, nn.Linear):
        return np.array(linear.weight.astype(mx.float32))
    scales, biases = linear.scales.astype(mx.float32), linear.biases.astype(mx.float32)
    return np.array(mx.dequantize(linear.weight, scales, biases, linear.group_size, linear.bits))


@pytest.mark.parametrize("kind", list(filter(is_decoded, Type)), ids=lambda kind: kind.name)
def test_every_type_loads_with_the_formats_values(kind, tmp_path):
    blocks = random_blocks(kind)
    tensors = {f"blk.0.{name}.weight": (blocks, kind) for name in NAMES.values()}
    path = write(tmp_path / "model.gguf", tensors)
    linear = load(path).up_proj
    path.write_bytes(b"")  # a layer that still mapped the file would now crash
    expected = gguf.dequantize(blocks, kind)
    if kind in KEPT_QUANTIZED:
        assert (linear.bits, linear.group_size) == (KEPT_QUANTIZED[kind], 32)
        np.testing.assert_allclose(values_of(linear), expected, rtol=1e-6)
    else:
        dtypes = {Type.F16: mx.float16, Type.BF16: mx.bfloat16}
        assert linear.weight.dtype == dtypes.get(kind, mx.float32)
        np.testing.assert_array_equal(values_of(linear), expected)


@pytest.mark.parametrize("branches", [Type.Q4_K, Type.Q4_0], ids=lambda kind: kind.name)
def test_a_fused_layer_of_mixed_types_computes_what_its_values_do(branches, tmp_path):
    fused, down = (random_blocks(branches, 1, 2 * WIDTH), branches), random_blocks(Type.Q6_K, 2)
    tensors = {"blk.0.ffn_up.weight": fused, "blk.0.ffn_down.weight": (down, Type.Q6_K)}
    path = write(tmp_path / "model.gguf", tensors, "phi3")
    layer = SwiGLU.from_state_dict(path, Layout("ffn_up", "ffn_up", "ffn_down"), "blk.0")
    x = np.random.default_rng(0).normal(size=(2, WIDTH)).astype(np.float32) / 1000
    gate, up = np.split(x.astype(float) @ gguf.dequantize(*fused).T, 2, axis=1)
    expected = (gate / (1 + np.exp(-gate)) * up) @ gguf.dequantize(down, Type.Q6_K).T
    np.testing.assert_allclose(layer(mx.array(x)), expected, atol=1e-4 * abs(expected).max())


def test_a_type_that_nothing_decodes_matters_only_in_the_layer(tmp_path):
    blocks = np.zeros((4, gguf.GGML_QUANT_SIZES[Type.Q8_K][1]), np.uint8), Type.Q8_K
    path = write(tmp_path / "model.gguf", ones(0) | ones(1) | {"blk.1.ffn_up.weight": blocks})
    assert load(path, 0).hidden_dims == 4
    with pytest.raises(ValueError, match=r"blk.1.ffn_up.weight.*received Q8_K"):
        load(path, 1)


def test_neither_other_tensors_nor_the_tokenizer_cost_memory(tmp_path):
    tokenizer = {"tokenizer.ggml.tokens": ["ab"] * 5000, "tokenizer.ggml.scores": [0.5] * 5000}
    embedding = {"token_embd.weight": np.ones((1024, 1024), np.float32)}
    path = write(tmp_path / "model.gguf", embedding | ones(), header=tokenizer)
    load(path)  # imports what it needs
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    layer = load(path)
    outside_mlx = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outside_mlx + mx.get_peak_memory() - before < 2**19
    assert layer.down_proj.weight.tolist() == [[1] * 4] * 4


def test_the_rest_of_the_block_is_passed_over_but_not_an_inner_norm(tmp_path):
    names = "attn_q", "ffn_norm", "post_ffw_norm", "shortconv.conv", "layer_output_scale"
    tensors = ones() | {f"blk.0.{name}.weight": np.ones(4, np.float32) for name in names}
    assert load(write(tmp_path / "model.gguf", tensors)).num_parameters() == 48
    tensors["blk.0.ffn_sub_norm.weight"] = np.ones(4, np.float32)
    with pytest.raises(ValueError, match=r"Unexpected: blk.0.ffn_sub_norm.weight"):
        load(write(tmp_path / "model.gguf", tensors))


@pytest.mark.parametrize(
    ("architecture", "activation"),
    [("llama", "silu"), ("qwen3", "silu"), ("gemma", "gelu_tanh"), ("gemma2", "gelu_tanh")],
)
def test_the_architecture_gives_the_activation(architecture, activation, tmp_path):
    path = write(tmp_path / "model.gguf", ones(), architecture)
    (tmp_path / "config.json").write_text('{"hidden_act": "relu"}')  # the header outranks it
    assert load(path).settings.activation == activation
    with pytest.raises(ValueError, match=f"activation='{activation}'.*header"):
        SwiGLU(4, 4, activation="relu").load_state_dict(path, "gguf", "blk.0")


def test_an_unfamiliar_architecture_asks_for_the_activation(tmp_path):
    path = write(tmp_path / "model.gguf", ones(), "grok")
    with pytest.raises(ValueError, match=r"grok.*Pass activation="):
        load(path)
    assert load(path, activation="gelu_tanh").settings.activation == "gelu_tanh"


def test_a_later_file_of_a_split_model_is_not_taken_for_silu(tmp_path):
    write(tmp_path / "model.gguf", ones(0) | ones(1), "gemma2", split_max_tensors=3)
    with pytest.raises(ValueError, match="Pass activation="):
        load(tmp_path / "model-00002-of-00002.gguf", 1)


@pytest.mark.parametrize(
    ("key", "per_block"),
    [
        ("gemma3n.activation_sparsity_scale", [1.64, -np.inf]),
        ("step35.swiglu_clamp_shexp", [16.0, 0.0]),
    ],
)
def test_a_step_in_the_header_is_refused_in_the_blocks_that_have_it(key, per_block, tmp_path):
    path = write(tmp_path / "model.gguf", ones(0) | ones(1), key.split(".")[0], {key: per_block})
    with pytest.raises(ValueError, match=key):
        load(path, 0, activation="silu")
    assert load(path, 1, activation="silu").hidden_dims == 4


def test_a_big_endian_file_is_refused(tmp_path):
    path = write(tmp_path / "model.gguf", ones(), endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        load(path)


def test_importing_the_package_does_not_import_gguf():
    code = "import sys, swiglu_mlx; sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
