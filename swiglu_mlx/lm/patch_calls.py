"""What runs when a patched module is called: our code where that is proved and pays, else its own.

Anything may have changed since ``patch``: an attribute, a child, a global, the class, the shape of
the input. So each call is proved anew, which under ``mx.compile`` means once.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend import cpu
from ..backend.calls import as_original
from ..backend.trees import arrays_in
from ..core.experts import eval_experts, gated_experts
from ..core.linears import kind_of
from ..core.mlp import eval_mlp, gated_mlp, lean_linear, lean_pays
from ..proof.mlp import Unproved, prove
from ..proof.per_token import NotPerToken
from ..proof.projections import linears_of, repeatable

Original = Callable[..., Any]


def call_mlp(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A gated MLP, dense or with experts."""
    ours = _train_mlp if module.training else _eval_mlp
    arrays = arrays_in((args, kwargs))
    out = ours(module, arrays, args, kwargs) if arrays else None
    return original(module, *args, **kwargs) if out is None else out


def call_layer(original: Original, layer: nn.Module, x: mx.array) -> mx.array:
    """Our own ``SwiGLU`` with projections of unknown class, which it cannot prove for itself."""
    twin = as_original(layer)
    if layer.training and isinstance(x, mx.array) and lean_pays(x, layer.settings.recompute):
        for name in linears_of(layer):
            twin[name] = _marked_if_repeatable(layer[name], x)
    return original(twin, x)


def call_matrix(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A plain or quantized ``Linear``, or an embedding's ``as_linear``."""
    out = lean_linear(module, args[0]) if len(args) == 1 and not kwargs else None
    return original(module, *args, **kwargs) if out is None else out


def call_adapter(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """An adapted projection outside an MLP, whose class may be unknown."""
    out = None
    match args:
        case [mx.array() as x] if not kwargs:
            may_gain = module.training and lean_pays(x)
            out = lean_linear(_marked_if_repeatable(module, x) if may_gain else module, x)
    return original(module, *args, **kwargs) if out is None else out


def _train_mlp(module: nn.Module, arrays: list[mx.array], args: Any, kwargs: Any) -> Any:
    x, options = arrays[0], module._lean_options
    if not lean_pays(x, options.recompute):
        return None
    try:
        recipe = prove(module, args, kwargs)
    except Unproved as reason:
        message = f"A patched {type(module).__name__} runs its original code, as {reason}."
        warnings.warn(message, stacklevel=4)
        return None
    layers = [_marked_if_repeatable(module[name], x) for name in recipe.names]
    settings = replace(options, activation=recipe.activation)
    if recipe.routed:
        return gated_experts(layers, x, arrays[1], settings)
    return gated_mlp(layers, x, settings, recipe.up_first)


def _eval_mlp(module: nn.Module, arrays: list[mx.array], args: Any, kwargs: Any) -> Any:
    x = arrays[0]
    if not (cpu.eval_pays(x) and cpu.eval_pays_for_a_proof(x, arrays_in(module))):
        return None
    try:
        recipe = prove(module, args, kwargs)
    except Unproved:  # only some speed is lost, so this is not worth a warning
        return None
    layers = [module[name] for name in recipe.names]
    if recipe.routed:
        return eval_experts(layers, x, arrays[1], recipe.activation)
    return eval_mlp(layers, x, recipe.activation, recipe.up_first)


def _marked_if_repeatable(projection: nn.Module, x: mx.array) -> nn.Module:
    if kind_of(projection) is None:
        with suppress(NotPerToken):
            return repeatable(projection, x)
    return projection
