"""mlx-lm's ``SwitchGLU``: a gated MLP with one matrix per expert."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from ..gate import ACTIVATIONS, exportable_gate
from ..settings import Settings
from .backward import multiply
from .linears import as_projection
from .mlp import (
    Layers,
    Started,
    eval_projection,
    gate_and_down,
    maybe_recomputed,
    split_if_fused,
    start_projection,
)
from .recompute import recomputed


def gated_experts(layers: Layers, x: mx.array, indices: mx.array, settings: Settings) -> mx.array:
    """Send the tokens ``x`` (..., D) to the experts ``indices`` (..., k), giving (..., k, D)."""

    def mlp(layers: Layers, x: mx.array, tokens: mx.array, experts: mx.array) -> mx.array:
        # Up comes first, as in mlx-lm, so that one seed gives the same dropout masks.
        branches = _gather_and_start(layers[:-1][::-1], x, tokens, experts)
        return gate_and_down(ACTIVATIONS[settings.activation], branches[::-1], layers[-1], experts)

    return maybe_recomputed(
        settings, partial(_sorted_by_expert, mlp), layers, *_aligned(x, indices)
    )


def eval_experts(layers: Layers, x: mx.array, indices: mx.array, activation: str) -> mx.array:
    """``gated_experts`` in ordinary ops."""

    def mlp(layers: Layers, x: mx.array, tokens: mx.array, experts: mx.array) -> mx.array:
        outputs = [eval_projection(layer, x[tokens], experts) for layer in layers[:-1]]
        gate, up = split_if_fused(outputs)
        h = exportable_gate(ACTIVATIONS[activation], gate, up)
        return eval_projection(layers[-1], h, experts)

    return _sorted_by_expert(mlp, layers, *_aligned(x, indices))


def _aligned(x: mx.array, indices: mx.array) -> tuple[mx.array, mx.array]:
    """Both, with one row for each token."""
    if x.shape[:-1] != indices.shape[:-1]:
        tokens = mx.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
        x, indices = (mx.broadcast_to(array, (*tokens, array.shape[-1])) for array in (x, indices))
    return x, mx.stop_gradient(indices)


def _sorted_by_expert(
    mlp: Callable[..., mx.array], layers: Layers, x: mx.array, indices: mx.array
) -> mx.array:
    """Run ``mlp`` with one row for each choice of an expert, sorted, and put its rows back."""
    order = mx.argsort(indices.flatten())
    tokens, experts = order // indices.shape[-1], indices.flatten()[order]
    out = mlp(layers, x.reshape(-1, 1, x.shape[-1]), tokens, experts)
    return out[mx.argsort(order)].reshape(*indices.shape, out.shape[-1])


def _gather_and_start(
    layers: Layers, x: mx.array, tokens: mx.array, experts: mx.array
) -> list[Started]:
    """The gate and up branches on ``x[tokens]``, which has k rows for each token."""
    projections = [as_projection(layer, x.dtype, experts) for layer in layers]
    if not all(projections):
        return [start_projection(layer, x[tokens], experts) for layer in layers]

    def gather_and_multiply(inputs: tuple[list[Any], mx.array, mx.array]) -> list[Any]:
        matmuls, x, tokens = inputs
        rows = x[tokens]
        return [multiply(each, rows) for each in matmuls]

    matmuls = [projection.without_finish() for projection in projections if projection]
    # The backward pass gathers the rows again, rather than hold them.
    products = recomputed(gather_and_multiply, (matmuls, x, tokens))
    return list(map(Started, projections, products))
