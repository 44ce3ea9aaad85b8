"""Read MLX's and mlx-lm's linear modules as projections.

Kinds go by exact type, since a subclass may do more, and by name, so that mlx-lm is optional.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.calls import original_class
from ..transforms.private import dropout_keep
from ..transforms.randomness import can_replay, next_key, replaying
from ..transforms.switches import exportable
from ..transforms.trees import trainable_arrays, with_trainable_arrays
from ..transforms.trials import trial
from .low_rank import adapter_factors
from .projections import Dense, DoRA, LoRA, Projection, Quantized

_KINDS = {
    "mlx.nn.layers.linear.Linear": "dense",
    "mlx.nn.layers.embedding.Embedding": "dense",
    "mlx.nn.layers.quantized.QuantizedLinear": "quantized",
    "mlx.nn.layers.quantized.QuantizedEmbedding": "quantized",
    "mlx.nn.layers.distributed.AllToShardedLinear": "repeatable",
    "mlx.nn.layers.distributed.ShardedToAllLinear": "repeatable",
    "mlx.nn.layers.distributed.QuantizedAllToShardedLinear": "repeatable",
    "mlx.nn.layers.distributed.QuantizedShardedToAllLinear": "repeatable",
    "mlx_lm.models.switch_layers.SwitchLinear": "dense",
    "mlx_lm.models.switch_layers.QuantizedSwitchLinear": "quantized",
    "mlx_lm.tuner.lora.LoRALinear": "lora",
    "mlx_lm.tuner.lora.LoRASwitchLinear": "lora",
    "mlx_lm.tuner.dora.DoRALinear": "dora",
    f"{__name__}.Repeatable": "repeatable",
    "mlx.nn.layers.dropout.Dropout": "dropout",
}


class Repeatable(nn.Module):
    """Marks a module of unknown class as treating each token alone, and as safe to run twice."""

    def __init__(self, module: nn.Module, check: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.module = module
        self.check = check  # raises if that no longer holds

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        self.check()
        return self.module(*args, **kwargs)


def kind_of(module: Any) -> str | None:
    """The kind of a linear module, or None if it is unknown and must be called exactly once.

    A "repeatable" module is called too, but may be called again. An embedding stands for its
    ``as_linear``.
    """
    kind = _kind_of_class(module)
    if kind in ("lora", "dora"):
        return kind if _is_usual_adapter(module) else None
    if kind in ("dense", "quantized"):
        return kind if _is_usual_matrix(module) else None
    return None if kind == "dropout" else kind


def as_projection(
    module: Any, input_dtype: mx.Dtype, experts: mx.array | None = None
) -> Projection | None:
    """The record for one call of ``module``, or None if the module itself must be called.

    If the call would draw a dropout mask, this advances the global generator in the same way.
    """
    return _record(kind_of(module), module, input_dtype, experts)


def logical_shape(module: Any) -> tuple[int, ...]:
    """The shape of a module's largest weight, (..., outputs, inputs), as if it were not packed."""
    holders = [part for part in module.modules() if isinstance(part.get("weight"), mx.array)]
    holder = max(holders, key=lambda part: part.weight.size)
    *leading, width = holder.weight.shape
    if "scales" in holder:  # mlx-lm's experts leave the mode's default as None
        width = width * 32 // (holder.bits or (8 if holder.mode == "mxfp8" else 4))
    return (*leading, width)


def _kind_of_class(module: Any) -> str | None:
    """None also if the code of that class has been replaced, or computes something new."""
    cls = original_class(module)
    return _kind_by_name(cls, vars(cls).get("__call__"), vars(cls).get("as_linear"))


@lru_cache
def _kind_by_name(cls: type, *methods: Any) -> str | None:
    kind = _KINDS.get(f"{cls.__module__}.{cls.__name__}")
    for name, method in zip(("__call__", "as_linear"), methods, strict=True):
        code = getattr(method, "__code__", None)
        if method and (code is None or code.co_qualname != f"{cls.__name__}.{name}"):
            return None
    return kind if kind in (None, "repeatable", "dropout") or _passes_trial(cls, kind) else None


@trial("{0.__name__} is not as we know it, so it is treated as a projection of unknown class")
def _passes_trial(cls: Any, kind: str) -> bool:
    """Whether our record for a small module of this class has its output and its gradients."""
    routed, has_dropout = "Switch" in cls.__name__, kind in ("lora", "dora") and can_replay()
    same_draws = partial(replaying, mx.random.key(0)) if can_replay() else nullcontext

    def ours(module: Any, x: mx.array) -> mx.array:
        projection: Any = _record(kind, module, x.dtype, experts)
        return projection.finish(projection.forward(x))

    def theirs(module: Any, x: mx.array) -> mx.array:
        return module(x, experts) if routed else getattr(module, "as_linear", module)(x)

    def results(call: Callable[..., mx.array]) -> mx.array:
        def run(x: mx.array, *weights: mx.array) -> mx.array:
            with same_draws(), exportable():
                return call(with_trainable_arrays(module, weights), x)

        outputs, grads = mx.vjp(run, inputs, [inputs[0]])
        return mx.concatenate([array.flatten() for array in (*outputs, *grads)])

    with same_draws(), mx.stream(mx.cpu):
        module = cls(64, 64, *[2] * routed, **({"dropout": 0.5} if has_dropout else {}))
        experts = mx.array([0, 1, 1]) if routed else None
        shapes = [(3, 1, 64), *(array.shape for array in trainable_arrays(module))]
        inputs = [mx.random.uniform(-0.25, 0.25, shape) for shape in shapes]
        return bool(mx.allclose(results(ours), results(theirs), rtol=1e-3, atol=1e-4))


def _record(
    kind: str | None, module: Any, input_dtype: mx.Dtype, experts: mx.array | None
) -> Projection | None:
    match kind:
        case "dense" | "quantized":
            return _matrix(module, input_dtype, experts)
        case "lora":
            return _lora(module, _matrix(module.linear, input_dtype, experts), input_dtype)
        case "dora":
            return _dora(module, _matrix(module.linear, input_dtype, experts), input_dtype)
    return None


def _is_usual_matrix(module: Any) -> bool:
    weight = module["weight"]
    if "bias" in module and module["bias"].shape != weight.shape[:-1]:
        return False
    if "scales" not in module:
        return True
    # Packed weights have no gradient. If they are unfrozen, MLX's own error should say so.
    unfrozen = module.trainable_parameter_filter(module, "weight", weight)
    return not unfrozen and "global_scale" not in module


def _is_usual_adapter(module: Any) -> bool:
    dropout, base = module.dropout, module.linear
    if _kind_of_class(dropout) != "dropout" or kind_of(base) not in ("dense", "quantized"):
        return False
    keep = dropout_keep(dropout)
    # An array in place of either number could need a gradient.
    numbers = isinstance(module.scale, Real) and isinstance(keep, Real)
    return numbers and (keep == 1 or can_replay())


def _matrix(module: Any, input_dtype: mx.Dtype, experts: mx.array | None) -> Dense | Quantized:
    weight = module["weight"]
    bias = None if hasattr(module, "as_linear") else module.get("bias")  # as_linear ignores one
    if "scales" not in module:
        return Dense(weight, bias, experts, _promoted(input_dtype, weight, bias))
    scales, biases = module["scales"], module.get("biases")
    dtype = _promoted(input_dtype, None if biases is None else scales, biases, bias)
    format = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
    return Quantized(weight, scales, biases, bias, experts, dtype, format)


def _lora(module: Any, base: Dense | Quantized, input_dtype: mx.Dtype) -> LoRA:
    a, b = module["lora_a"], module["lora_b"]
    # The rank comes first in both. Only the experts' factors are stored as (outputs, inputs).
    a, b = (a.T, b) if base.experts is None else (a, b.swapaxes(-1, -2))
    keep = dropout_keep(module.dropout)
    a, b, scale = adapter_factors(a, b, float(module.scale / keep), input_dtype)
    key = next_key() if keep < 1 else None
    return LoRA(base, Dense(a, None, base.experts, a.dtype), b, scale, keep, key)


def _dora(module: Any, base: Dense | Quantized, input_dtype: mx.Dtype) -> DoRA:
    weight = base.weight
    if isinstance(base, Quantized):
        weight = mx.dequantize(weight, base.scales, base.biases, **base.format)
    adapted = weight + (module.scale * module["lora_b"].T) @ module["lora_a"].T
    gain = module["m"] / mx.stop_gradient(mx.linalg.norm(adapted, axis=1))
    return DoRA(_lora(module, base._replace(bias=None), input_dtype), gain, base.bias)


def _promoted(dtype: mx.Dtype, *arrays: mx.array | None) -> mx.Dtype:
    return mx.result_type(dtype, *(array for array in arrays if array is not None))
