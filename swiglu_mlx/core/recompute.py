"""Run any per-token function a tile at a time, holding only its inputs for the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import mlx.core as mx

from ..backend.autodiff import delayed_until, is_floating, vjp_of_floats, with_vjp
from ..backend.matmul import at_least_float32
from ..backend.randomness import current_key, replaying
from ..backend.trees import arrays_in, map_arrays, snapshot, trainable_flags, with_arrays

Arrays = list[mx.array]

# Fewer rows leave a GPU's matmuls waiting for their weights.
MIN_TILE_TOKENS = 512
# Tiles form a chain, which takes time to build, and which MLX walks by recursion.
MAX_TILES = 128


def default_tile(tokens: int, width: int, shared: Any, least: int = MIN_TILE_TOKENS) -> int:
    """A tile size for a function whose temporaries have ``width`` elements per token.

    Tiling adds a float32 sum for each trainable weight in ``shared``, so a tile whose temporaries
    are smaller than those weights saves nothing. Inputs under two tiles are left whole.
    """
    arrays, trainable = arrays_in(shared), trainable_flags(shared)
    summed = sum(array.size for array, trains in zip(arrays, trainable, strict=True) if trains)
    tiles = min(max(1, tokens // max(least, summed // width)), MAX_TILES)
    return max(1, -(-tokens // tiles))


def recomputed(
    fn: Callable[..., Any], shared: Any, *tokens: mx.array, tile: int | None = None
) -> Any:
    """Return ``fn(shared, *tokens)``, and run it again in the backward pass.

    Results that the backward pass does not read cost nothing there, as MLX is lazy.

    Args:
        fn: Returns an array or a list of arrays. It must capture no array that needs a gradient,
            and have no effect but to draw from the global generator, which is replayed.
        shared: A tree of modules and arrays, which ``fn`` receives a copy of.
        tokens: Arrays with one token per row. The first is floating.
        tile: The most rows to give ``fn`` at once. Default: all.
    """
    tiles = _Tiles(fn, shared, tokens[0].shape[0], tile)
    traced = False

    def forward(tokens: Arrays, params: Arrays, key: mx.array) -> Any:
        nonlocal traced  # the first run advances the generator; jvp and vmap run it again
        with replaying(key) if traced else nullcontext():
            traced = True
            return tiles.forward(tokens, params)

    def backward(tokens: Arrays, params: Arrays, key: mx.array, d_output: Any) -> Any:
        with replaying(key):
            _, d_tokens, d_params = tiles.vjp(tokens, params, arrays_in(d_output))
        return d_tokens, d_params, mx.zeros_like(key)

    return with_vjp(forward, backward, list(tokens), arrays_in(shared), current_key())


def weighted_sum(
    fn: Callable[..., mx.array], shared: Any, *tokens: mx.array, weights: mx.array, tile: int
) -> mx.array:
    """Return ``sum(weights * fn(shared, *tokens))``, for an ``fn`` with one number per token.

    The arguments are those of ``recomputed``; ``weights`` gets no gradient. A sum's gradient is
    known up to a factor, so each tile's is taken at once, and nothing runs twice. The factor
    comes too late to save a float16 gradient from underflow.
    """

    def values_first(*args: Any) -> mx.array:
        # Tiles wait for each other's gradients only. Values left for last would hold their inputs.
        return with_vjp(
            lambda values: values, lambda values, d: delayed_until(d, values), fn(*args)
        )

    tiles = _Tiles(values_first, shared, tokens[0].shape[0], tile)
    inputs, key = (list(tokens), arrays_in(shared)), current_key()
    [values], *grads = tiles.vjp(*inputs, [weights])

    def backward(total: mx.array, weights: mx.array, _: Any, factor: mx.array) -> Any:
        scaled = map_arrays(lambda grad, _: (factor * grad).astype(grad.dtype), grads)
        return mx.zeros_like(total), mx.zeros_like(weights), scaled

    def plain(_: mx.array, weights: mx.array, inputs: tuple[Arrays, Arrays]) -> mx.array:
        with replaying(key):
            return (weights * tiles.forward(*inputs)).sum()

    total = mx.stop_gradient((weights * values).sum())
    return with_vjp(lambda total, *_: total, backward, total, weights, inputs, plain=plain)


class _Tiles:
    """``fn`` over slices of rows. Each waits for the last, or MLX would hold them all at once."""

    def __init__(self, fn: Callable[..., Any], shared: Any, count: int, tile: int | None) -> None:
        self.fn = fn
        self.shared = snapshot(shared)
        self.trainable = trainable_flags(shared)
        self.slices = [slice(None)]
        if tile and tile < count:
            self.slices = [slice(start, start + tile) for start in range(0, count, tile)]

    def forward(self, tokens: Arrays, params: Arrays) -> Any:
        shared = with_arrays(self.shared, params)
        outputs: list[Arrays] = []
        done: Arrays = []
        for rows in self.slices:
            x, *rest = (array[rows] for array in tokens)
            output = self.fn(shared, delayed_until(x, *done), *rest)
            outputs.append(done := arrays_in(output))
        return with_arrays(output, _join(outputs))

    def vjp(self, tokens: Arrays, params: Arrays, d_outputs: Arrays) -> tuple[Arrays, ...]:
        """The outputs, and the gradients of ``tokens`` and of ``params``."""
        n = len(tokens)

        def fn(arrays: Arrays) -> Any:
            return self.fn(with_arrays(self.shared, arrays[n:]), *arrays[:n])

        outputs, d_tokens = [], []
        totals: Arrays = []
        done: Arrays = []
        for rows in self.slices:
            d_tile = [array[rows] for array in d_outputs]
            tile = [array[rows] for array in tokens]
            tile = [delayed_until(t, *d_tile, *done) if is_floating(t) else t for t in tile]
            output, grads = vjp_of_floats(fn, tile + params, d_tile)
            outputs.append(output)
            d_tokens.append(grads[:n])
            totals = list(map(_add_wide, totals, grads[n:])) if totals else grads[n:]
            # Waiting for a frozen weight's gradient would compute it.
            done = grads[:n] + [
                t for t, trains in zip(totals, self.trainable, strict=True) if trains
            ]
        d_params = [total.astype(param.dtype) for total, param in zip(totals, params, strict=True)]
        return _join(outputs), _join(d_tokens), d_params


def _add_wide(total: mx.array, term: mx.array) -> mx.array:
    return at_least_float32(total) + term


def _join(tiles: Sequence[Arrays]) -> Arrays:
    return [mx.concatenate(list(pieces)) for pieces in zip(*tiles, strict=True)]
