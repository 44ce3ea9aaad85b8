"""What a model's config says that its MLP computes, of which the weights carry no trace."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from ..gate import ACTIVATIONS
from .layouts import Layout, as_layout

Values = dict[str, Any]


class Config(NamedTuple):
    """A config.json or a GGUF header. ``source`` names it in errors."""

    source: str
    values: Values | None  # None if it cannot be read


NO_CONFIG = Config("the layout", {})

# Another program's config.json may lie beside a file. A model's has one of these.
_MODEL_KEYS = {"model_type", "architectures", "architecture", "hidden_size", "_class_name"}
# The first that a config has is the one that counts.
_ACTIVATION_KEYS = (
    "hidden_activation",
    "hidden_act",
    "dense_act_fn",
    "feed_forward_proj",
    "activation_function",
    "activation",
)
_SYNONYMS = {
    "swish": "silu",
    "swiglu": "silu",
    "gated-silu": "silu",
    "gated-gelu": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# A GGUF header names only the architecture, and a config.json may leave out its model's default.
_SILU_MODELS = {
    "cohere2", "command-r", "deepseek", "deepseek2", "ernie4_5", "exaone", "exaone4", "falcon-h1",
    "glm4", "glm4moe", "granite", "granitehybrid", "hunyuan-dense", "internlm2", "jamba", "lfm2",
    "lfm2_moe", "lfm2moe", "llama", "llama4", "minicpm", "minicpm3", "mistral", "mistral3",
    "nomic-bert", "olmo", "olmo2", "phi3", "qwen", "qwen2", "qwen2moe", "qwen2vl", "qwen3",
    "qwen35", "qwen3moe", "qwen3next", "qwen3vl", "seed_oss", "smollm3", "stablelm",
}  # fmt: skip
# Patterns for keys that add a step to an MLP, such as a clamp, and the value that turns it off.
_EXTRA_STEPS = {
    "mlp_multipliers": [1, 1],
    "swiglu_(limit|clamp|alpha)|gegelu_limit": 0,
    "activation_sparsity_pattern|activation_situ_": 0,
    "activation_sparsity_scale": -math.inf,
    "quantize_activations": False,
}
_PART_OF_GPT_OSS = {"swiglu_limit": 7, "swiglu_alpha": 1.702}
_LANGUAGE_MODEL_PREFIX = r"language_model|text_model|^model\.layers"


def choose_activation(layout: str | Layout, config: Config, prefix: str) -> str:
    """The activation for a new layer, when the caller names none."""
    possible = _possible_activations(layout, config, prefix)
    if not possible and not _MODEL_KEYS & (config.values or {}).keys():
        return "silu"
    if len(possible) != 1 or not possible <= ACTIVATIONS.keys():
        raise ValueError(
            f"Going by {config.source}, this layer's activation is {_either(possible)}. "
            f"Pass activation= with one of {', '.join(ACTIVATIONS)}."
        )
    return possible.pop()


def check_activation(activation: str, layout: str | Layout, config: Config, prefix: str) -> None:
    """Refuse to load weights into a layer whose activation they were not trained with."""
    possible = _possible_activations(layout, config, prefix)
    if possible and activation not in possible:
        raise ValueError(
            f"Expected a layer with activation={_either(possible)}, going by {config.source}, "
            f"received one with {activation!r}. If you mean that, pass "
            f"layout={replace(as_layout(layout), activation=activation)}."
        )


def check_no_extra_steps(activation: str, layout: Layout, config: Config, prefix: str) -> None:
    """Refuse a model whose MLP does more than the layer would."""
    built_in = _PART_OF_GPT_OSS if activation == "gpt_oss" else {}
    extras = {
        key: value
        for part in _parts(config.values or {}, prefix)
        for key, value in part.items()
        if _adds_step(key, value, prefix)
        if key not in layout.ignore and value != built_in.get(key)
    }
    if extras:
        raise ValueError(
            f"Expected an MLP with only a {activation} gate, but {config.source} also has "
            f"{extras}, which the layer would not apply. Use the model's own class with "
            "swiglu_mlx.patch or, if that does not bear on these weights, pass "
            f"layout={replace(layout, ignore=(*layout.ignore, *extras))}."
        )


def _adds_step(key: str, value: Any, prefix: str) -> bool:
    """Whether this entry of a config adds a step to the MLP at ``prefix``."""
    for pattern, off in _EXTRA_STEPS.items():
        if re.search(pattern, key) and value != off:
            per_block = isinstance(value, list) and not isinstance(off, list)
            entries = _for_block(value, prefix) if per_block else [value]
            return any(entry not in (off, None) for entry in entries)
    return False


def _for_block(entries: list[Any], prefix: str) -> list[Any]:
    """The entry of the block that ``prefix`` numbers, or all of them if that is not clear."""
    block = next((int(name) for name in prefix.split(".") if name.isdecimal()), len(entries))
    return entries[block : block + 1] or entries


def _possible_activations(layout: str | Layout, config: Config, prefix: str) -> set[str]:
    """Empty if nothing says, and more than one if the layer may be in parts that differ."""
    if isinstance(layout, Layout) and layout.activation:  # the caller's own word
        return {layout.activation}
    if config.values is None:
        return {"unknown"}  # which no layer has, so the caller is asked
    whole, *parts = _parts(config.values, prefix)
    text = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole
    default = as_layout(layout).activation or _default_of(text) or _default_of(whole)
    main = _named_in(text) or _named_in(whole) or ({default} if default else set())
    of_parts = {name for part in parts for name in _named_in(part)}
    if of_parts and not main:  # the layer may be in the main model, which leaves its default out
        return of_parts | {"silu"}
    return of_parts | main


def _parts(values: Values, prefix: str) -> list[Values]:
    """``values``, then each config nested in it that may describe the layer at ``prefix``."""
    nested = list(values.values())
    if "text_config" in values and re.search(_LANGUAGE_MODEL_PREFIX, prefix):
        nested = [values["text_config"]]
    below = [part for inner in nested if isinstance(inner, dict) for part in _parts(inner, prefix)]
    return [values, *below]


def _named_in(values: Values) -> set[str]:
    """The activation that one config states: none, one, or two if its word is ambiguous."""
    model = values.get("model_type")
    # These models ignore their hidden_act, which says something else.
    if values.get("use_swiglu_ffn"):
        return {"silu"}
    if model == "gpt_oss" or values.get("swiglu_alpha"):
        return {"gpt_oss"}
    name = next((str(values[key]) for key in _ACTIVATION_KEYS if values.get(key)), None)
    if (model, name) == ("gemma", "gelu"):
        return {"gelu", "gelu_tanh"}  # mlx-lm reads it as the first, transformers as the second
    return {_SYNONYMS.get(name, name)} if name else set()


def _default_of(values: Values) -> str | None:
    model = str(values.get("model_type"))
    if "gemma" in model:
        return "gelu_tanh"
    return "silu" if model in _SILU_MODELS else None


def _either(names: set[str]) -> str:
    return " or ".join(map(repr, sorted(names))) or "not named"
