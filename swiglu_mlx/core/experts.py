"""mlx-lm's ``SwitchGLU`` in training: a gated MLP with one matrix per expert."""

import mlx.core as mx

from ..gate import Activation
from ..settings import Settings
from .linears import kind_of
from .mlp import Layers, branches, run, tail
from .recompute import recomputed


def gated_experts(layers: Layers, x: mx.array, indices: mx.array, settings: Settings) -> mx.array:
    """Send the tokens ``x`` (..., D) to the experts ``indices`` (..., k), giving (..., k, D)."""
    if x.shape[:-1] != indices.shape[:-1]:
        tokens = mx.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
        x, indices = (mx.broadcast_to(array, (*tokens, array.shape[-1])) for array in (x, indices))
    return run(_sorted_by_expert, layers, x, settings, mx.stop_gradient(indices))


def _sorted_by_expert(
    activation: Activation, layers: Layers, x: mx.array, indices: mx.array
) -> mx.array:
    order = mx.argsort(indices.flatten())
    experts = indices.flatten()[order]

    def gather_and_project(
        shared: tuple[Layers, mx.array, mx.array], x: mx.array
    ) -> list[mx.array]:
        layers, tokens, experts = shared
        # Up comes first, as in mlx-lm, so that one seed gives the same dropout masks.
        return branches(layers[::-1], x[tokens], experts)[0][::-1]

    shared = (layers[:-1], order // indices.shape[-1], experts)
    x = x.reshape(-1, 1, x.shape[-1])
    if all(map(kind_of, layers[:-1])):  # gather again rather than hold k copies of x
        outputs = recomputed(gather_and_project, shared, x)
    else:
        outputs = gather_and_project(shared, x)
    out = tail(activation, layers[-1], outputs, [None] * len(outputs), experts)
    return out[mx.argsort(order)].reshape(*indices.shape, out.shape[-1])
