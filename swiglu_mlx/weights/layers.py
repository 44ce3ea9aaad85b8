"""Build, fill and empty a layer. Nothing changes until every check has passed and all is read."""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..core.linears import logical_shape
from .config import check_activation, check_no_extra_steps, choose_activation
from .convert import Arrays, Spec, from_layout, to_layout
from .keys import FIELDS, abridged
from .layouts import ROLES, Layout, as_layout, as_prefix
from .sources import Weights, open_checkpoint

Layer = TypeVar("Layer", bound=nn.Module)


def build_layer(
    make: Callable[..., Layer],
    weights: Weights,
    layout: str | Layout,
    prefix: str,
    options: dict[str, Any],
) -> Layer:
    """``make(dims, hidden_dims, **options)``, with projections that hold ``weights``."""
    if fixed := options.keys() & {"dims", "hidden_dims", "bias", "key"}:
        raise TypeError(
            f"Expected no {abridged(fixed)}: sizes, biases and values come from weights."
        )
    stored_as, prefix = as_layout(layout), as_prefix(prefix)
    checkpoint = open_checkpoint(weights)
    params, specs = from_layout(checkpoint, stored_as, prefix)
    if "activation" not in options:
        options = {**options, "activation": choose_activation(layout, checkpoint.config, prefix)}
    # The key spares the global generator. Its weights are lazy, and are never computed.
    gate = specs["gate_proj"]
    layer = make(gate.inputs, gate.outputs, key=mx.random.key(0), **options)
    check_no_extra_steps(layer.settings.activation, stored_as, checkpoint.config, prefix)
    mx.eval(params)  # until now they depend on the file
    for role in ROLES:
        layer[role] = linear_holding(params[role], specs[role].quantization)
    return layer


def load_layer(layer: nn.Module, weights: Weights, layout: str | Layout, prefix: str) -> None:
    stored_as, prefix = as_layout(layout), as_prefix(prefix)
    _check_plain(layer, "Load the weights before you adapt or shard the layer.")
    checkpoint = open_checkpoint(weights)
    params, specs = from_layout(checkpoint, stored_as, prefix)
    for role, name in stored_as.names.items():
        _check_fit(role, _spec_of(layer[role]), prefix + name, specs[role])
    check_activation(layer.settings.activation, layout, checkpoint.config, prefix)
    check_no_extra_steps(layer.settings.activation, stored_as, checkpoint.config, prefix)
    mx.eval(params)
    layer.update(params)


def save_layer(layer: nn.Module, layout: str | Layout, prefix: str) -> Arrays:
    _check_plain(
        layer,
        "Merge adapters first, as in layer.up_proj = layer.up_proj.fuse(), "
        "or keep everything with layer.save_weights(path).",
    )
    params = {role: layer[role].parameters() for role in ROLES}
    tensors = to_layout(params, as_layout(layout), as_prefix(prefix))
    mx.eval(tensors)
    return tensors


def linear_holding(arrays: Arrays, quantization: dict[str, Any] | None) -> nn.Module:
    """A Linear or QuantizedLinear, without the constructor, which would draw random weights."""
    kind = nn.QuantizedLinear if quantization else nn.Linear
    linear = kind.__new__(kind)
    nn.Module.__init__(linear)
    fields: dict[str, Any] = {field: arrays[field] for field in FIELDS if field in arrays}
    if quantization:
        fields = {"biases": None, **quantization, **fields}
    for name, value in fields.items():
        setattr(linear, name, value)
    if quantization:
        linear.freeze()
    return linear


def _check_plain(layer: nn.Module, advice: str) -> None:
    """Refuse a layer that holds more, or less, than a layout describes."""
    others = [
        f"{role} as {type(layer[role]).__name__}"
        for role in ROLES
        if not isinstance(layer[role], (nn.Linear, nn.QuantizedLinear))
    ]
    usual = {f"{role}.{field}" for role in ROLES for field in FIELDS}
    if extras := others or dict(tree_flatten(layer.parameters())).keys() - usual:
        raise ValueError(
            "Expected a layer of three Linear or QuantizedLinear projections, which is all that "
            f"a layout describes, received one with {abridged(extras)}. {advice}"
        )


def _spec_of(linear: nn.Module) -> Spec:
    outputs, inputs = logical_shape(linear)
    quantization = None
    if "scales" in linear:
        quantization = {name: getattr(linear, name) for name in ("group_size", "bits", "mode")}
    return Spec(inputs, outputs, "bias" in linear, quantization)


def _check_fit(role: str, own: Spec, name: str, stored: Spec) -> None:
    if (own.outputs, own.inputs) != (stored.outputs, stored.inputs):
        problem = (
            f"Expected {name} to give {role} the shape {own.outputs, own.inputs}, "
            f"received {stored.outputs, stored.inputs}."
        )
    elif own.bias and not stored.bias:
        problem = f"Missing {name}.bias: the layer's {role} has a bias."
    elif stored.bias and not own.bias:
        problem = f"Unexpected {name}.bias: the layer's {role} has no bias."
    elif own.quantization != stored.quantization:
        remedy = "Load into an unquantized layer, then call nn.quantize on it."
        if stored.quantization:
            remedy = f"Call nn.quantize(layer, {_arguments(stored)}) on an unquantized layer first."
        problem = (
            f"Expected {name} to be {_storage(own)}, like the layer's {role}, "
            f"received it {_storage(stored)}. {remedy}"
        )
    else:
        return
    raise ValueError(f"{problem} SwiGLU.from_state_dict builds a layer that fits the weights.")


def _storage(spec: Spec) -> str:
    return f"quantized with {_arguments(spec)}" if spec.quantization else "unquantized"


def _arguments(spec: Spec) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in (spec.quantization or {}).items())
