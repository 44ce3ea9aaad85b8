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

from .. import device
from ..core.experts import eval_experts, gated_experts
from ..core.linears import kind_of
from ..core.mlp import eval_mlp, gated_mlp, lean_linear, lean_pays
from ..proof.mlp import Recipe, Unproved, prove
from ..proof.per_token import NotPerToken
from ..proof.projections import linears_of, repeatable
from ..proof.sharing import shared
from ..settings import expects_gradient
from ..transforms.calls import as_original
from ..transforms.trees import arrays_in

Original = Callable[..., Any]


def call_mlp(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A gated MLP, dense or with experts."""
    arrays = arrays_in((args, kwargs))
    if not (arrays and _is_worth_a_proof(module, *arrays)):
        return original(module, *args, **kwargs)
    try:
        recipe = shared(prove, module, args, kwargs)
    except Unproved as reason:
        if expects_gradient(module):  # in eval mode only some speed is lost
            message = f"A patched {type(module).__name__} runs its original code, as {reason}."
            warnings.warn(message, stacklevel=3)
    else:
        return _run_recipe(recipe, module, *arrays)
    return original(module, *args, **kwargs)


def call_layer(original: Original, layer: nn.Module, x: mx.array) -> mx.array:
    """Our own ``SwiGLU`` with projections of unknown class, which it cannot prove for itself."""
    twin = as_original(layer)
    is_lean = isinstance(x, mx.array) and lean_pays(x, layer.settings.recomputes())
    if is_lean and expects_gradient(layer):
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
            may_gain = expects_gradient(module) and lean_pays(x)
            out = lean_linear(_marked_if_repeatable(module, x) if may_gain else module, x)
    return original(module, *args, **kwargs) if out is None else out


def _is_worth_a_proof(module: nn.Module, x: mx.array, *others: mx.array) -> bool:
    if others and device.only_we_can_run(module):
        return True
    if expects_gradient(module):
        return lean_pays(x, module._lean_options.recomputes())
    return device.eval_pays(x) and device.eval_pays_for_a_proof(x, arrays_in(module))


def _run_recipe(recipe: Recipe, module: nn.Module, x: mx.array, *others: mx.array) -> mx.array:
    layers = [module[name] for name in recipe.names]
    if not expects_gradient(module):
        if recipe.routed:
            return eval_experts(layers, x, others[0], recipe.activation)
        return eval_mlp(layers, x, recipe.activation, recipe.up_first)
    layers = [_marked_if_repeatable(layer, x) for layer in layers]
    settings = replace(module._lean_options, activation=recipe.activation)
    if recipe.routed:
        return gated_experts(layers, x, others[0], settings)
    return gated_mlp(layers, x, settings, recipe.up_first)


def _marked_if_repeatable(projection: nn.Module, x: mx.array) -> nn.Module:
    if kind_of(projection) is None:
        with suppress(NotPerToken):
            return repeatable(projection, x)
    return projection
