"""Read MLX's and mlx-lm's linear modules as projections.

Kinds go by exact type, since a subclass may do more, and by name, so that mlx-lm is optional.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from ..backend.randomness import next_key
from .projections import Dense, LoRA, Projection, Quantized

_KINDS = {
    "mlx.nn.layers.linear.Linear": "dense",
    "mlx.nn.layers.quantized.QuantizedLinear": "quantized",
    "mlx.nn.layers.distributed.AllToShardedLinear": "sharded",
    "mlx.nn.layers.distributed.ShardedToAllLinear": "sharded",
    "mlx.nn.layers.distributed.QuantizedAllToShardedLinear": "sharded",
    "mlx.nn.layers.distributed.QuantizedShardedToAllLinear": "sharded",
    "mlx_lm.models.switch_layers.SwitchLinear": "dense",
    "mlx_lm.models.switch_layers.QuantizedSwitchLinear": "quantized",
    "mlx_lm.tuner.lora.LoRALinear": "lora",
    "mlx_lm.tuner.lora.LoRASwitchLinear": "lora",
    "mlx_lm.tuner.dora.DoRALinear": "dora",
}
_BASES = ("dense", "quantized")
_DROPOUT = "mlx.nn.layers.dropout.Dropout"


class Rescale(NamedTuple):
    """What DoRA does after its matmuls."""

    scale: mx.array
    bias: mx.array | None

    def __call__(self, y: mx.array) -> mx.array:
        y = (self.scale * y).astype(y.dtype)
        return y if self.bias is None else y + self.bias


def kind_of(module: Any) -> str | None:
    """The kind of a linear module, or None if it is unknown and must be called exactly once."""
    kind = _KINDS.get(_name_of(module))
    if kind in ("lora", "dora"):
        usual = _name_of(module.dropout) == _DROPOUT and kind_of(module.linear) in _BASES
        return kind if usual else None
    if kind == "quantized":
        # Packed weights have no gradient. If they are unfrozen, MLX's own error should say so.
        unfrozen = module.trainable_parameter_filter(module, "weight", module["weight"])
        return None if unfrozen or "global_scale" in module else kind
    return kind


def read(module: Any, experts: mx.array | None) -> tuple[Projection | None, Rescale | None]:
    """A module's matmuls, or None if it must be called, and the step that follows them, if any."""
    match kind_of(module):
        case "dense" | "quantized":
            return _base(module, experts), None
        case "lora":
            return _adapted(module, _base(module.linear, experts), experts), None
        case "dora":
            base = _base(module.linear, experts)
            adapted = _adapted(module, base._replace(bias=None), experts)
            return adapted, Rescale(module.m / _row_norms(adapted), base.bias)
    return None, None


def logical_shape(module: Any) -> tuple[int, ...]:
    """The shape of a known module's weight, (..., outputs, inputs), as if it were not packed."""
    base = module.get("linear", module)
    *leading, width = base.weight.shape
    if "scales" in base:  # mlx-lm's experts leave the mode's default as None
        width = width * 32 // (base.bits or (8 if base.mode == "mxfp8" else 4))
    return (*leading, width)


def _name_of(module: Any) -> str:
    """The full name of the module's class, or "" if its ``__call__`` has been replaced."""
    kind = type(module)
    code = getattr(kind.__call__, "__code__", None)
    own = code is not None and code.co_qualname == f"{kind.__name__}.__call__"
    return f"{kind.__module__}.{kind.__name__}" if own else ""


def _base(module: Any, experts: mx.array | None) -> Dense | Quantized:
    if "scales" not in module:
        return Dense(module["weight"], module.get("bias"), experts)
    format = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
    packed = module["weight"], module["scales"], module.get("biases")
    return Quantized(*packed, module.get("bias"), experts, format)


def _adapted(module: Any, base: Dense | Quantized, experts: mx.array | None) -> LoRA:
    a, b = module["lora_a"], module["lora_b"]
    if experts is None:  # only the experts' factors are stored as (outputs, inputs)
        a, b = a.T, b.T
    keep = module.dropout._p_1 if module.dropout.training else 1
    key = next_key() if keep < 1 else None
    return LoRA(base, Dense(a, None, experts), Dense(b, None, experts), module.scale, keep, key)


def _row_norms(lora: LoRA) -> mx.array:
    base = lora.base
    weight = mx.dequantize(*base[:3], **base.format) if isinstance(base, Quantized) else base.weight
    adapted = weight + (lora.scale * lora.b.weight) @ lora.a.weight
    return mx.stop_gradient(mx.linalg.norm(adapted, axis=1))
