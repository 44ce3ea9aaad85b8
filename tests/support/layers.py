"""Layers of every kind, and the plain composition that they must match."""

import io
import re
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear

from swiglu_mlx import SwiGLU

NAMES = ("gate_proj", "up_proj", "down_proj")
MODES = {"default": {}, "recompute": {"recompute": True, "tile_tokens": 4}}


def convert(linear, kind, dropout=0.0):
    """``linear`` as "dense", "quantized", "lora", "qlora", "dora" or "qdora"."""
    if kind.startswith("q"):
        linear = linear.to_quantized(group_size=32)
    if kind.endswith("ora"):
        adapter = DoRALinear if kind.endswith("dora") else LoRALinear
        linear = adapter.from_base(linear.freeze(), r=4, dropout=dropout)
        linear.lora_b = 0.01 * mx.random.normal(linear.lora_b.shape)
    return linear


def make(kinds="dense", dims=32, hidden=64, dtype=mx.float32, bias=True, dropout=0.0, **options):
    layer = SwiGLU(dims, hidden, bias, **options)
    layer.set_dtype(dtype)
    for name, kind in zip(NAMES, [kinds] * 3 if isinstance(kinds, str) else kinds, strict=True):
        layer[name] = convert(layer[name], kind, dropout)
    mx.eval(layer.parameters())
    return layer


def plain(layer, x):
    gate = layer.gate_proj(x)
    return layer.down_proj(gate * mx.sigmoid(gate) * layer.up_proj(x))


def ours(layer, x):
    return layer(x)


def as_function(forward, layer):
    """``forward`` as a function of the trainable parameters and x."""

    def function(params, x):
        original = layer.trainable_parameters()
        try:
            return forward(layer.update(params), x)
        finally:
            layer.update(original)

    return function


def as_loss(forward, layer):
    """Not linear in the output, so the forward pass matters to every gradient."""
    function = as_function(forward, layer)
    return lambda params, x: mx.sin(function(params, x).astype(mx.float32) + 1).sum()


def gradients(forward, layer, x):
    return mx.value_and_grad(as_loss(forward, layer), (0, 1))(layer.trainable_parameters(), x)


def primitives(tree):
    """How often each primitive runs in the unevaluated graph of ``tree``."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *(array for _, array in tree_flatten(tree)))
    return Counter(re.findall(r'label ="(\w+)', dot.getvalue()))


def matmuls(tree):
    counts = primitives(tree)
    return counts["Matmul"] + counts["AddMM"] + counts["QuantizedMatmul"]


class Recorder(nn.Module):
    """A projection of a kind that the layer cannot know: random, and with a side effect."""

    def __init__(self, linear):
        super().__init__()
        self.inner = linear
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        y = self.inner(x)
        return mx.tanh(y) * mx.random.uniform(shape=y.shape)
