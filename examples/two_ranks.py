"""Tensor- and data-parallel gradients, checked against those of one unsharded layer.

mlx.launch --backend ring --hosts 127.0.0.1 -n 2 python examples/two_ranks.py
"""

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.distributed import shard_linear
from mlx.utils import tree_flatten

from swiglu_mlx import SwiGLU

world = mx.distributed.init()
x = mx.random.normal((8, 256, 64), key=mx.random.key(1))


def build(quantized: bool = False, **options) -> SwiGLU:
    mlp = SwiGLU(64, 256, key=mx.random.key(0), **options)  # the same weights on every rank
    if quantized:
        nn.quantize(mlp)
    return mlp


def shard(mlp: SwiGLU) -> SwiGLU:
    mlp.gate_proj = shard_linear(mlp.gate_proj, "all-to-sharded", group=world)
    mlp.up_proj = shard_linear(mlp.up_proj, "all-to-sharded", group=world)
    mlp.down_proj = shard_linear(mlp.down_proj, "sharded-to-all", group=world)
    return mlp


def mine(array: mx.array, axis: int = 0) -> mx.array:
    return mx.split(array, world.size(), axis)[world.rank()]


def report(name: str, found, expected) -> None:
    pairs = zip(tree_flatten(found), tree_flatten(expected), strict=True)
    error = max((mx.abs(a - b).max() / mx.abs(b).max()).item() for (_, a), (_, b) in pairs)
    print(f"rank {world.rank()}, {name}: relative error {error:.1e}", flush=True)


d_out = mx.cos(x)
d_x, grads = build().backward(x, d_out)
my_grads = {
    name: {"weight": mine(grad["weight"], axis=1 if name == "down_proj" else 0)}
    for name, grad in grads.items()
}
quantized_d_x, _ = build(quantized=True).backward(x, d_out)

for mode, options in {"default": {}, "recompute": {"recompute": True, "tile_tokens": 300}}.items():
    report(f"tensor-parallel, {mode}", shard(build(**options)).backward(x, d_out), (d_x, my_grads))

    sharded_d_x, _ = shard(build(quantized=True, **options)).backward(x, d_out)
    report(f"tensor-parallel, quantized, {mode}", sharded_d_x, quantized_d_x)

    _, local_grads = build(**options).backward(mine(x), world.size() * mine(d_out))
    report(f"data-parallel, {mode}", nn.average_gradients(local_grads, world), grads)
