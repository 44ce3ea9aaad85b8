"""A gated MLP over any linear modules: one path for the layer, patched models and experts.

``layers`` is gate, up and down; or one fused projection whose halves are gate and up, and down.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from .. import device
from ..gate import ACTIVATIONS, Activation, exportable_gate, gate_forward, matched
from ..settings import Settings, expects_gradient
from ..transforms.ordering import weight_gradients_first
from ..transforms.switches import exportable
from ..transforms.trees import trainable_arrays, with_trainable_arrays
from .backward import gate_and_multiply, multiply
from .linears import as_projection, kind_of, logical_shape
from .matmul import as_rows
from .projections import DoRA, Products, Projection
from .recompute import MIN_TILE_TOKENS, default_tile, recomputed

Layers = Sequence[Any]

# Below this many elements in the input, Python's overhead outweighs the memory saved.
SMALL_INPUT = 2**16


class Started(NamedTuple):
    """A projection whose matmuls have run."""

    projection: Projection | None  # None if its module had to be called
    products: Products  # then that module's output

    def output(self) -> mx.array:
        return self.projection.finish(self.products) if self.projection else self.products


def lean_pays(x: mx.array, recompute: bool = False) -> bool:
    """Whether to train on ``x`` with the lean backward pass, rather than with plain autodiff."""
    return recompute or x.size * device.matmul_speedup(x) >= SMALL_INPUT


def gated_mlp(layers: Layers, x: mx.array, settings: Settings, up_first: bool = False) -> mx.array:
    """Map ``x`` of shape (..., D) through the MLP, with the lean backward pass."""

    def whole_mlp(layers: Layers, x: mx.array) -> mx.array:
        branches = [start_projection(layer, x) for layer in layers[:-1]]
        return gate_and_down(ACTIVATIONS[settings.activation], branches, layers[-1], None, up_first)

    return maybe_recomputed(settings, whole_mlp, layers, x)


def eval_mlp(layers: Layers, x: mx.array, activation: str, up_first: bool = False) -> mx.array:
    """The MLP in ordinary ops, which export, compile shapeless and differentiate."""
    project = eval_projection if device.eval_pays(x) else _call
    gate, up = split_if_fused([project(layer, x) for layer in layers[:-1]], up_first)
    return project(layers[-1], exportable_gate(ACTIVATIONS[activation], gate, up))


def lean_linear(module: Any, x: mx.array) -> mx.array | None:
    """One projection outside an MLP, in its own mode. None if there is nothing to gain."""
    if not _gains(module, x):
        return None
    if not expects_gradient(module):
        return eval_projection(module, x)
    rows, [module] = _weight_gradients_first(as_rows(x), [module])
    return start_projection(module, rows).output().reshape(*x.shape[:-1], -1)


def _gains(module: Any, x: Any) -> bool:
    if not (isinstance(x, mx.array) and x.dtype in (mx.float32, mx.bfloat16, mx.float16)):
        return False
    if not (lean_pays(x) if expects_gradient(module) else device.eval_pays(x)):
        return False
    match kind_of(module):
        case "dense" | "quantized":  # autodiff holds only x for these too
            return device.converting_pays(x, module["weight"])
        case "repeatable":
            return expects_gradient(module)
        case kind:
            return kind is not None


def eval_projection(layer: Any, x: mx.array, experts: mx.array | None = None) -> mx.array:
    """``layer(x)`` in ordinary ops, by our routes for matmuls."""
    projection = as_projection(layer, x.dtype, experts)
    if projection is None:
        return _call(layer, x, experts)
    with exportable():
        return projection.finish(projection.forward(x))


def maybe_recomputed(
    settings: Settings,
    mlp: Callable[..., mx.array],
    layers: Layers,
    x: mx.array,
    *expert_indices: mx.array,
) -> mx.array:
    """``mlp(layers, x, *expert_indices)``, recomputed in tiles if ``settings`` asks for that.

    ``expert_indices`` is empty, or one array of each token's experts, (..., k).
    """
    x, layers = _weight_gradients_first(x, layers)
    if unknown := [type(layer).__name__ for layer in layers if kind_of(layer) is None]:
        if settings.recomputes():
            message = f"recompute=True is ignored: a {unknown[0]} may not be safe to run twice."
            warnings.warn(message, stacklevel=2)
        return mlp(layers, x, *expert_indices)
    tokens = [as_rows(array) for array in (x, *expert_indices)]
    if settings.recomputes():
        tile = settings.tile_tokens or _default_tile(layers, *tokens)
        out = recomputed(mlp, layers, *tokens, tile=tile)
    else:
        out = mlp(layers, *tokens)
    return out.reshape(*x.shape[:-1], *out.shape[1:])


def start_projection(layer: Any, x: mx.array, experts: mx.array | None = None) -> Started:
    """Run the matmuls of ``layer`` that read ``x``."""
    if projection := as_projection(layer, x.dtype, experts):
        return Started(projection, multiply(projection.without_finish(), x))
    if kind_of(layer) is None:
        return Started(None, _call(layer, x, experts))
    return Started(None, recomputed(lambda args: _call(*args), (layer, x, experts)))


def gate_and_down(
    activation: Activation,
    branches: list[Started],
    down_layer: Any,
    experts: mx.array | None,
    up_first: bool = False,
) -> mx.array:
    """The MLP from its gate and up ``branches`` onwards."""
    gate, up = _gate_and_up(branches, up_first)
    down = as_projection(down_layer, gate.dtype, experts)
    if down is None:
        if kind_of(down_layer) is None:
            return _call(down_layer, gate_forward(activation, gate, up), experts)
        # Autodiff would hold h for the module, so compute it again.
        inputs = branches, down_layer, experts
        return recomputed(partial(_gate_and_call, activation, up_first), inputs)
    if any(isinstance(branch.projection, DoRA) for branch in branches):
        # Autodiff would hold gate and up both before and after DoRA's gain, so apply it again.
        again = partial(_gate_and_multiply, activation, up_first)
        return down.finish(recomputed(again, (branches, down.without_finish())))
    return down.finish(gate_and_multiply(activation, down.without_finish(), gate, up))


def _gate_and_call(activation: Activation, up_first: bool, inputs: Any) -> mx.array:
    branches, down_layer, experts = inputs
    h = gate_forward(activation, *_gate_and_up(branches, up_first))
    return _call(down_layer, h, experts)


def _gate_and_multiply(activation: Activation, up_first: bool, inputs: Any) -> Products:
    branches, down = inputs
    return gate_and_multiply(activation, down, *_gate_and_up(branches, up_first))


def _gate_and_up(branches: list[Started], up_first: bool) -> list[mx.array]:
    return matched(*split_if_fused([branch.output() for branch in branches], up_first))


def split_if_fused(outputs: list[mx.array], up_first: bool = False) -> list[mx.array]:
    """Gate and up, from the outputs of two projections or of one."""
    if len(outputs) == 2:
        return outputs
    halves = list(mx.split(outputs[0], 2, axis=-1))
    return halves[::-1] if up_first else halves


def _call(layer: Any, x: mx.array, experts: mx.array | None = None) -> mx.array:
    return layer(x) if experts is None else layer(x, experts, sorted_indices=True)


def _weight_gradients_first(x: mx.array, layers: Layers) -> tuple[mx.array, Layers]:
    """``x``, and copies of the known layers, such that d_x waits for their weights' gradients."""
    known = [layer if kind_of(layer) else None for layer in layers]
    weights = trainable_arrays(known)
    if not weights:
        return x, layers
    x, weights = weight_gradients_first(x, weights)
    copies = with_trainable_arrays(known, weights)
    return x, [layer if copy is None else copy for layer, copy in zip(layers, copies, strict=True)]


def _default_tile(layers: Layers, x: mx.array, expert_indices: mx.array | None = None) -> int:
    *experts, _, hidden = logical_shape(layers[-1])
    if expert_indices is None:
        return default_tile(len(x), hidden, layers, device.traits().min_mlp_tile_tokens)
    k = expert_indices.shape[-1]
    return default_tile(len(x), k * hidden, layers, least=MIN_TILE_TOKENS * experts[0] // k)
