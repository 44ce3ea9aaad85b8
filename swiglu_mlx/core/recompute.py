"""Hold only a function's inputs, and run it again in the backward pass, a tile at a time."""

import math
from collections.abc import Callable, Sequence
from contextvars import copy_context
from itertools import compress
from typing import Any

import mlx.core as mx

from .. import device
from ..transforms.autodiff import Arrays, is_floating, vjp_of_floats, with_vjp
from ..transforms.ordering import delayed_until
from ..transforms.randomness import can_replay, current_key, replaying
from ..transforms.trees import (
    arrays_in,
    snapshot,
    structure_of,
    trainable_arrays,
    trainable_flags,
    with_arrays,
)
from .matmul import at_least_float32

MIN_TILE_TOKENS = 512  # fewer rows leave a GPU's matmuls waiting for their weights
TILE_STEP = 64  # a GPU's matmuls work in blocks of this many rows
MAX_TILES = 128  # each adds to the graph, which takes time to build


def default_tile(tokens: int, width: int, shared: Any, least: int = MIN_TILE_TOKENS) -> int:
    """A tile size for a function whose temporaries have ``width`` elements per token.

    Tiling adds a float32 sum for each trainable weight in ``shared``, so a tile whose temporaries
    are smaller than those weights saves nothing. Inputs under two tiles are left whole, and others
    are cut evenly.
    """
    trained = sum(array.size for array in trainable_arrays(shared))
    least = max(least, max(trained, device.traits().min_tile_elements) // width)
    steps = max(1, math.ceil(tokens / TILE_STEP))
    steps_per_tile = math.ceil(least / TILE_STEP)
    tiles = 1 if steps < 2 * steps_per_tile else min(math.ceil(steps / steps_per_tile), MAX_TILES)
    return TILE_STEP * math.ceil(steps / tiles)


def recomputed(
    fn: Callable[..., Any], shared: Any, *tokens: mx.array, tile: int | None = None
) -> Any:
    """Return ``fn(shared, *tokens)``, and run it again in the backward pass.

    Results that the backward pass does not read cost nothing there, as MLX is lazy.

    Args:
        fn: Returns a tree of arrays, and captures no array that needs a gradient. The second run
            gets a copy of ``shared`` as it was before the first, and the same random numbers.
        shared: A tree of modules and arrays.
        tokens: Arrays with one token per row, which are cut into tiles. The first is floating.
        tile: The most rows to give ``fn`` at once. Default: all.
    """
    if not can_replay():
        return fn(shared, *tokens)
    tiles = Tiles(fn, shared, tokens, tile)
    inputs = snapshot((list(tokens), arrays_in(shared), current_key()))
    result = tiles.forward(shared, list(tokens))
    outputs = arrays_in(result)

    def run_again(tokens: Arrays, params: Arrays, key: mx.array) -> Arrays:
        return _floats_in(tiles.replay(tokens, params, key))

    def backward(tokens: Arrays, params: Arrays, key: mx.array, d_outputs: Arrays) -> Any:
        _, d_tokens, d_params = tiles.vjp(tokens, params, key, d_outputs)
        return d_tokens, d_params, mx.zeros_like(key)

    # The forward pass has run. Hand its result over once and let go, as MLX keeps these functions.
    first_run = [_floats_in(outputs)]
    floats = iter(with_vjp(lambda *_: first_run.pop(), backward, *inputs, plain=run_again))
    return with_arrays(
        result, (next(floats) if is_floating(y) else mx.stop_gradient(y) for y in outputs)
    )


class Tiles:
    """``fn`` over slices of rows. Each waits for the last, or MLX would hold them all at once."""

    def __init__(
        self, fn: Callable[..., Any], shared: Any, tokens: Sequence[mx.array], tile: int | None
    ) -> None:
        context = copy_context()  # a second run is a forward pass, though a backward one calls it
        self.fn = lambda *args: context.copy().run(fn, *args)
        self.trainable = trainable_flags(shared)
        self.structure = structure_of(shared)
        self.slices = [slice(None)]
        if tile and tile < len(tokens[0]):
            self.slices = [slice(start, start + tile) for start in range(0, len(tokens[0]), tile)]

    def forward(self, shared: Any, tokens: Arrays) -> Any:
        """Only the first tile draws from the global generator, so that no long chain forms."""
        _, *keys = self._keys(current_key())
        result = self.fn(shared, *self._rows(tokens, self.slices[0]))
        outputs = [arrays_in(result)]
        for rows, key in zip(self.slices[1:], keys, strict=True):
            x, *rest = self._rows(tokens, rows)
            with replaying(key):
                outputs.append(arrays_in(self.fn(shared, delayed_until(x, *outputs[-1]), *rest)))
        return with_arrays(result, _joined(outputs))

    def replay(self, tokens: Arrays, params: Arrays, key: mx.array) -> Any:
        """``forward`` again, with ``params`` as the shared arrays and the generator at ``key``."""
        with replaying(key):
            return self.forward(with_arrays(self.structure, params), tokens)

    def vjp(
        self, tokens: Arrays, params: Arrays, key: mx.array, d_outputs: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The floating outputs, and the gradients of ``tokens`` and of ``params``."""
        layout = structure_of((key, tokens, params))

        def run_tile(arrays: Arrays) -> Arrays:
            key, tokens, params = with_arrays(layout, arrays)
            with replaying(key):
                return _floats_in(self.fn(with_arrays(self.structure, params), *tokens))

        # The second run waits for its turn, and mx.compile cannot merge it with the first.
        key, params = delayed_until((key, params), *d_outputs)
        outputs, d_tokens = [], []
        totals: Arrays = []
        wait_for: Arrays = []
        for rows, tile_key in zip(self.slices, self._keys(key), strict=True):
            d_output = self._rows(d_outputs, rows)
            inputs = delayed_until(self._rows(tokens, rows), *d_output, *wait_for)
            output, grads = vjp_of_floats(run_tile, [tile_key, *inputs, *params], d_output)
            _, d_inputs, d_params = with_arrays(layout, grads)
            outputs.append(output)
            d_tokens.append(d_inputs)
            totals = list(map(add_wide, totals, d_params)) if totals else d_params
            # Waiting for a frozen weight's gradient would compute it.
            wait_for = d_inputs + list(compress(totals, self.trainable))
        d_params = [total.astype(param.dtype) for total, param in zip(totals, params, strict=True)]
        return _joined(outputs), _joined(d_tokens), d_params

    def _rows(self, arrays: Arrays, rows: slice) -> Arrays:
        return arrays if len(self.slices) == 1 else [array[rows] for array in arrays]

    def _keys(self, key: mx.array) -> Arrays:
        """The state of the generator for each tile: ``key`` itself, then keys unrelated to it."""
        others = len(self.slices) - 1
        # The generator itself splits key, so split its complement.
        return [key, *mx.random.split(~key, others)] if others else [key]


def _floats_in(tree: Any) -> Arrays:
    return list(filter(is_floating, arrays_in(tree)))


def add_wide(total: mx.array, term: mx.array) -> mx.array:
    """One step of a sum that half precision would stall."""
    return at_least_float32(total) + term


def _joined(tiles: Sequence[Arrays]) -> Arrays:
    return [mx.concatenate(list(pieces)) for pieces in zip(*tiles, strict=True)]
