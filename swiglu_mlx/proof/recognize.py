"""Try the proofs on a module before it has been called, with a made-up training input."""

import inspect
import re
from itertools import permutations
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.calls import original_class
from ..transforms.private import set_training
from ..transforms.trees import snapshot
from .mlp import NotGated, Recipe, Unproved, prove
from .per_token import NotPerToken
from .projections import LinearShape, linears_of, repeatable, shape_if_linear

_BATCH = (2, 64)


def recognize(module: nn.Module) -> Recipe | None:
    """What ``module`` computes in training. None if it is no gated MLP at all.

    Raises:
        Unproved: It resembles one, but computes something else or cannot be traced.
    """
    first = _first_projection(list(linears_of(module).values()))
    if first is None or not callable(module):
        return None
    parameters = inspect.signature(original_class(module).__call__).parameters
    takes_indices = len(first.shape) == 3 and len(parameters) > 2
    indices = [mx.zeros((*_BATCH, 2), mx.uint32)] if takes_indices else []
    try:
        return prove(_training_copy(module), (_input_for(first), *indices), {})
    except Unproved as error:
        # Attention and recurrent layers can have an MLP's shapes. They are not worth reporting.
        words = " ".join([type(module).__name__, *parameters])
        if isinstance(error, NotGated) or re.search(r"(?i)attention|attn|cache|\bmask", words):
            return None
        raise


def why_not_repeatable(projection: nn.Module) -> str | None:
    """Why a projection of unknown class must run exactly once in training, if it must."""
    linear: Any = shape_if_linear(projection)
    try:
        repeatable(_training_copy(projection), _input_for(linear))
    except NotPerToken as reason:
        return str(reason)
    return None


def _first_projection(linears: list[LinearShape]) -> LinearShape | None:
    """A projection that could be a gate, going by shapes."""
    for gate, up, down in permutations(linears, 3):
        if gate.shape == up.shape and gate.shape[-2] == down.shape[-1]:
            return gate
    for fused, down in permutations(linears, 2):
        if fused.shape[-2] == 2 * down.shape[-1]:
            return fused
    return None


def _input_for(linear: LinearShape) -> mx.array:
    return mx.zeros((*_BATCH, linear.shape[-1]), mx.result_type(*linear.dtypes or [mx.float32]))


def _training_copy(module: nn.Module) -> nn.Module:
    twin = snapshot(module)
    for part in twin.modules():
        set_training(part, True)
    return twin
