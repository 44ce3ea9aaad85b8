"""Build, fill and empty a layer. Nothing changes until every check has passed and all is read."""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..backend.randomness import replaying
from ..core.linears import logical_shape
from .activations import check_activation, choose_activation
from .convert import Arrays, Form, read, write
from .keys import FIELDS, some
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
        raise TypeError(f"Expected no {some(fixed)}: sizes, biases and values come from weights.")
    where = as_layout(layout), as_prefix(prefix)
    tensors, config = open_checkpoint(weights)
    params, forms = read(tensors, *where)
    if "activation" not in options:
        options = {**options, "activation": choose_activation(layout, config)}
    # The random weights are lazy, and are replaced before anything computes them.
    with replaying(mx.random.key(0)):
        layer = make(forms["gate_proj"].inputs, forms["gate_proj"].outputs, **options)
        for role, (inputs, outputs, bias, quantization) in forms.items():
            linear = nn.QuantizedLinear if quantization else nn.Linear
            layer[role] = linear(inputs, outputs, bias, **(quantization or {}))
    mx.eval(params)  # until now they depend on the file
    layer.update(params)
    return layer


def load_layer(layer: nn.Module, weights: Weights, layout: str | Layout, prefix: str) -> None:
    where = as_layout(layout), as_prefix(prefix)
    _check_plain(layer, "Load the weights before you adapt or shard the layer.")
    tensors, config = open_checkpoint(weights)
    params, forms = read(tensors, *where)
    for role, name in where[0].names.items():
        _check_fit(role, _form_of(layer[role]), where[1] + name, forms[role])
    check_activation(layer.settings.activation, layout, config)
    mx.eval(params)
    layer.update(params)


def save_layer(layer: nn.Module, layout: str | Layout, prefix: str) -> Arrays:
    where = as_layout(layout), as_prefix(prefix)
    _check_plain(
        layer,
        "Merge adapters first, as in layer.up_proj = layer.up_proj.fuse(), "
        "or keep everything with layer.save_weights(path).",
    )
    tensors = write({role: layer[role].parameters() for role in ROLES}, *where)
    mx.eval(tensors)
    return tensors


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
            f"a layout describes, received one with {some(extras)}. {advice}"
        )


def _form_of(linear: nn.Module) -> Form:
    outputs, inputs = logical_shape(linear)
    quantization = None
    if "scales" in linear:
        quantization = {name: getattr(linear, name) for name in ("group_size", "bits", "mode")}
    return Form(inputs, outputs, "bias" in linear, quantization)


def _check_fit(role: str, own: Form, name: str, stored: Form) -> None:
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


def _storage(form: Form) -> str:
    return f"quantized with {_arguments(form)}" if form.quantization else "unquantized"


def _arguments(form: Form) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in (form.quantization or {}).items())
