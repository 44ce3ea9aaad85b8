"""A gated MLP over any linear modules: one path for the layer, patched models and experts.

``layers`` is gate, up and down; or one fused projection whose halves are gate and up, and down.
"""

import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import mlx.core as mx

from ..backend import cpu
from ..backend.exporting import refuse_export
from ..backend.matmul import as_rows
from ..backend.ordering import other_gradients_first
from ..backend.trees import arrays_in, trainable_flags, with_trainable_arrays
from ..gate import ACTIVATIONS, Activation, exportable_gate, gate_forward, matched
from ..settings import Settings
from .backward import gate_and_multiply, multiply
from .linears import as_projection, kind_of, logical_shape
from .projections import DoRA, Products, Projection
from .recompute import MIN_TILE_TOKENS, default_tile, recomputed

Layers = Sequence[Any]
# A projection with its products; or None with the output of a module that had to be called.
Branch = tuple[Projection | None, Products]

# An input with fewer elements has a megabyte or two to save, at a fixed cost that would show.
SMALL_INPUT = 2**16


def lean_pays(x: mx.array, recompute: bool = False) -> bool:
    """Whether to train on ``x`` with the lean backward pass, rather than with plain autodiff."""
    return recompute or x.size * (16 if cpu.plain_matmul_is_slow(x) else 1) >= SMALL_INPUT


def gated_mlp(layers: Layers, x: mx.array, settings: Settings, up_first: bool = False) -> mx.array:
    """Map ``x`` of shape (..., D) through the MLP, with the lean backward pass."""

    def whole_mlp(layers: Layers, x: mx.array) -> mx.array:
        branches = [start_projection(layer, x) for layer in layers[:-1]]
        return gate_and_down(ACTIVATIONS[settings.activation], branches, layers[-1], None, up_first)

    return in_mode(settings, whole_mlp, layers, x)


def eval_mlp(layers: Layers, x: mx.array, activation: str, up_first: bool = False) -> mx.array:
    """The MLP in ordinary ops, which export, compile shapeless and differentiate."""
    project = eval_projection if cpu.eval_pays(x) else _call
    gate, up = split_if_fused([project(layer, x) for layer in layers[:-1]], up_first)
    return project(layers[-1], exportable_gate(ACTIVATIONS[activation], gate, up))


def lean_linear(module: Any, x: mx.array) -> mx.array | None:
    """One projection outside an MLP, in its own mode. None if there is nothing to gain."""
    if not (isinstance(x, mx.array) and x.dtype in (mx.float32, mx.bfloat16, mx.float16)):
        return None
    if not (lean_pays(x) if module.training else cpu.eval_pays(x)):
        return None
    kind = kind_of(module)
    if kind is None or (kind == "dense" and not cpu.plain_matmul_is_slow(x)):
        return None
    if kind == "quantized" and not cpu.blas_pays(x, module["weight"]):
        return None
    if not module.training:
        return None if kind == "repeatable" else eval_projection(module, x)
    refuse_export()
    x, [module] = _weight_gradients_first(x, [module])
    return _output(start_projection(module, x))


def eval_projection(layer: Any, x: mx.array, experts: mx.array | None = None) -> mx.array:
    """``layer(x)`` in ordinary ops, by our routes for matmuls."""
    projection = as_projection(layer, x.dtype, experts)
    if projection is None:
        return _call(layer, x, experts)
    with cpu.exportable():
        return projection.finish(projection.forward(x))


def in_mode(
    settings: Settings,
    mlp: Callable[..., mx.array],
    layers: Layers,
    x: mx.array,
    *choices: mx.array,
) -> mx.array:
    """Return ``mlp(layers, x, *choices)``, recomputed in tiles if ``settings`` asks for that.

    ``choices`` is empty, or the experts that each token goes to, of shape (..., k).
    """
    refuse_export()
    x, layers = _weight_gradients_first(x, layers)
    if not settings.recompute:
        return mlp(layers, x, *choices)
    if unknown := [type(layer).__name__ for layer in layers if kind_of(layer) is None]:
        message = f"recompute=True is ignored: a {unknown[0]} may not be safe to run twice."
        warnings.warn(message, stacklevel=2)
        return mlp(layers, x, *choices)
    tokens = [as_rows(array) for array in (x, *choices)]
    tile = settings.tile_tokens or _default_tile(layers, *tokens)
    out = recomputed(mlp, layers, *tokens, tile=tile)
    return out.reshape(*x.shape[:-1], *out.shape[1:])


def start_projection(layer: Any, x: mx.array, experts: mx.array | None = None) -> Branch:
    """Run the matmuls of ``layer`` that read ``x``."""
    if projection := as_projection(layer, x.dtype, experts):
        return projection, multiply(projection.matmuls(), x)
    if kind_of(layer) is None:
        return None, _call(layer, x, experts)
    return None, recomputed(lambda args: _call(*args), (layer, x, experts))


def gate_and_down(
    activation: Activation,
    branches: list[Branch],
    layer: Any,
    experts: mx.array | None,
    up_first: bool = False,
) -> mx.array:
    """The MLP from its gate and up ``branches`` onwards. ``layer`` is the down projection."""

    def gate_and_up(branches: list[Branch]) -> list[mx.array]:
        return matched(*split_if_fused(list(map(_output, branches)), up_first))

    def through_down(inputs: tuple[list[Branch], Any, mx.array | None]) -> Products:
        branches, target, experts = inputs
        gate, up = gate_and_up(branches)
        if down is None:
            return _call(target, gate_forward(activation, gate, up), experts)
        return gate_and_multiply(activation, target, gate, up)

    down = as_projection(layer, gate_and_up(branches)[0].dtype, experts)
    inputs = branches, down.matmuls() if down else layer, experts
    # Autodiff would also hold DoRA's results after its gain, or the h of a module that is called.
    holds_more = down is None or any(isinstance(projection, DoRA) for projection, _ in branches)
    if holds_more and kind_of(layer) is not None:
        return _output((down, recomputed(through_down, inputs)))
    return _output((down, through_down(inputs)))


def _output(branch: Branch) -> mx.array:
    projection, products = branch
    return projection.finish(products) if projection else products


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
    weights = list(compress(arrays_in(known), trainable_flags(known)))
    if not weights:
        return x, layers
    x, [weights] = other_gradients_first(x, weights)
    copies = with_trainable_arrays(known, weights)
    return x, [layer if copy is None else copy for layer, copy in zip(layers, copies, strict=True)]


def _default_tile(layers: Layers, x: mx.array, choices: mx.array | None = None) -> int:
    *experts, _, hidden = logical_shape(layers[-1])
    if choices is None:
        return default_tile(len(x), hidden, layers)
    k = choices.shape[-1]
    return default_tile(len(x), k * hidden, layers, least=MIN_TILE_TOKENS * experts[0] // k)
