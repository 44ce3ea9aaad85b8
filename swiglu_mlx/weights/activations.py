"""What a checkpoint says about its activation, of which the weights carry no trace."""

from dataclasses import replace
from typing import Any

from ..gate import ACTIVATIONS
from ..settings import Settings
from .layouts import Layout, as_layout

_CONFIG_KEYS = ("hidden_activation", "hidden_act", "dense_act_fn", "feed_forward_proj")
_TRANSFORMERS_NAMES = {
    "swish": "silu",
    "gated-silu": "silu",
    "gated-gelu": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def choose_activation(layout: str | Layout, config: dict[str, Any]) -> str:
    """The activation for a new layer, when the caller names none."""
    # A config may leave out its model's default, which for Gemma is not silu.
    stated = _stated(layout, config) or (set() if config else {Settings.activation})
    if len(stated) != 1 or not stated <= ACTIVATIONS.keys():
        raise ValueError(
            f"By config.json, this layer's activation is {_either(stated) or 'not named'}. "
            f"Pass activation= with one of {', '.join(ACTIVATIONS)}."
        )
    return stated.pop()


def check_activation(activation: str, layout: str | Layout, config: dict[str, Any]) -> None:
    stated = _stated(layout, config)
    if stated and activation not in stated:
        raise ValueError(
            f"Expected a layer with activation={_either(stated)}, as the layout or config.json "
            f"says, received one with {activation!r}. If you mean that, pass "
            f"layout={replace(as_layout(layout), activation=activation)}."
        )


def _stated(layout: str | Layout, config: dict[str, Any]) -> set[str]:
    """The activations that the layer may have. Empty if nothing says."""
    if isinstance(layout, Layout) and layout.activation:  # the caller's own word
        return {layout.activation}
    implied = as_layout(layout).activation
    named = _named_in(config) or implied
    if named == "gelu" and config.get("model_type") == "gemma":
        return {"gelu", "gelu_tanh"}  # mlx-lm reads it as the first, transformers as the second
    if nested := _named_below(config):
        # A model of several parts. This layer may be in any, even one that leaves its default out.
        return nested | {named or Settings.activation}
    return {named} if named else set()


def _named_in(config: dict[str, Any]) -> str | None:
    if config.get("use_swiglu_ffn"):  # DINOv2 then ignores its hidden_act, which says "gelu"
        return "silu"
    names = (str(config[key]) for key in _CONFIG_KEYS if config.get(key))
    return next((_TRANSFORMERS_NAMES.get(name, name) for name in names), None)


def _named_below(config: dict[str, Any]) -> set[str]:
    parts = [part for part in config.values() if isinstance(part, dict)]
    return {name for part in parts for name in (_named_in(part), *_named_below(part)) if name}


def _either(names: set[str]) -> str:
    return " or ".join(map(repr, sorted(names)))
