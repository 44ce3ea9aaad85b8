"""A gated MLP in training, over any linear modules: one path for dense, patched and expert layers.

``layers`` is gate, up and down; or a fused projection whose first half is the gate, and down.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import mlx.core as mx

from ..backend import device
from ..backend.autodiff import prompt_gradients
from ..backend.matmul import as_rows
from ..backend.trees import arrays_in, map_arrays, trainable_flags
from ..gate import ACTIVATIONS, Activation, gate_forward, matched
from ..settings import Settings
from .backward import gate_and_project, project
from .linears import Rescale, kind_of, logical_shape, read
from .projections import Projection
from .recompute import MIN_TILE_TOKENS, default_tile, recomputed

Layers = Sequence[Any]

# An input with fewer elements has a megabyte or two to save, at a fixed cost that would show.
SMALL_INPUT = 2**16


def lean_pays(x: mx.array, recompute: bool = False) -> bool:
    """Whether to train on ``x`` with the lean backward pass, rather than with plain autodiff."""
    slow_otherwise = x.itemsize < 4 and device.runs_on_fast_blas()
    return recompute or x.size * (16 if slow_otherwise else 1) >= SMALL_INPUT


def gated_mlp(layers: Layers, x: mx.array, settings: Settings) -> mx.array:
    """Map ``x`` of shape (..., D) through the MLP, with the lean backward pass."""
    return run(_dense, layers, x, settings)


def run(
    body: Callable[..., mx.array],
    layers: Layers,
    x: mx.array,
    settings: Settings,
    *choices: mx.array,
) -> mx.array:
    """Call ``body(activation, layers, x, *choices)`` in the mode that ``settings`` asks for.

    ``choices`` is empty, or the experts that each token goes to, of shape (..., k).
    """
    body = partial(body, ACTIVATIONS[settings.activation])
    known = [kind_of(layer) is not None for layer in layers]
    x, layers = _with_prompt_gradients(x, layers, known)
    if settings.recompute and not all(known):
        name = type(layers[known.index(False)]).__name__
        warnings.warn(
            f"recompute=True is ignored: a {name} may not be safe to run twice.", stacklevel=2
        )
    if not (settings.recompute and all(known)):
        return body(layers, x, *choices)
    tokens = [as_rows(array) for array in (x, *choices)]
    tile = settings.tile_tokens or _default_tile(layers, *tokens)
    out = recomputed(body, layers, *tokens, tile=tile)
    return out.reshape(*x.shape[:-1], *out.shape[1:])


def branches(
    layers: Layers, x: mx.array, experts: mx.array | None = None
) -> tuple[list[mx.array], list[Rescale | None]]:
    """The matmuls of the gate and up projections, and what DoRA leaves to do to each."""
    outputs, rescales = [], []
    for layer in layers:
        projection, rescale = read(layer, experts)
        outputs.append(_call(layer, x, experts) if projection is None else project(projection, x))
        rescales.append(rescale)
    return outputs, rescales


def tail(
    activation: Activation,
    layer: Any,
    outputs: list[mx.array],
    rescales: list[Rescale | None],
    experts: mx.array | None = None,
) -> mx.array:
    """The gate and the down projection ``layer``, on what ``branches`` returned."""
    down, last_rescale = read(layer, experts)

    def finish(
        shared: tuple[Projection | Any, list[Rescale | None]], *outputs: mx.array
    ) -> mx.array:
        target, rescales = shared
        values = [r(y) if r else y for r, y in zip(rescales, outputs, strict=True)]
        gate, up = matched(*(values if len(values) == 2 else mx.split(values[0], 2, axis=-1)))
        if down is None:
            return _call(target, gate_forward(activation, gate, up), experts)
        return gate_and_project(activation, target, gate, up)

    shared = (down or layer, rescales)
    # Autodiff would hold DoRA's rescaled values, or a sharded layer's h. Both are cheap to redo.
    redo = (down is None or any(rescales)) and kind_of(layer) is not None
    out = recomputed(finish, shared, *outputs) if redo else finish(shared, *outputs)
    return last_rescale(out) if last_rescale else out


def _dense(activation: Activation, layers: Layers, x: mx.array) -> mx.array:
    return tail(activation, layers[-1], *branches(layers[:-1], x))


def _call(layer: Any, x: mx.array, experts: mx.array | None) -> mx.array:
    return layer(x) if experts is None else layer(x, experts, sorted_indices=True)


def _with_prompt_gradients(
    x: mx.array, layers: Layers, known: list[bool]
) -> tuple[mx.array, Layers]:
    """``x`` and copies of the known layers, passed through ``prompt_gradients``."""
    chosen = list(compress(layers, known))
    params = list(compress(arrays_in(chosen), trainable_flags(chosen)))
    if not params:
        return x, layers
    x, params = prompt_gradients(x, params)
    remaining = iter(params)
    swap = partial(map_arrays, lambda array, trainable: next(remaining) if trainable else array)
    return x, [swap(layer) if copy else layer for layer, copy in zip(layers, known, strict=True)]


def _default_tile(layers: Layers, x: mx.array, choices: mx.array | None = None) -> int:
    *experts, _, hidden = logical_shape(layers[-1])
    if choices is None:
        return default_tile(len(x), hidden, layers)
    k = choices.shape[-1]
    return default_tile(len(x), k * hidden, layers, least=MIN_TILE_TOKENS * experts[0] // k)
