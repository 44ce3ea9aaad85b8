"""Sum a loss over tiles of tokens, and take each tile's gradient while its arrays are at hand."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..core.recompute import Tiles
from ..transforms.autodiff import Arrays, with_vjp
from ..transforms.ordering import delayed_until
from ..transforms.randomness import can_replay, current_key
from ..transforms.trees import arrays_in, map_arrays, snapshot


def weighted_sum(
    fn: Callable[..., mx.array], shared: Any, *tokens: mx.array, weights: mx.array, tile: int
) -> mx.array:
    """Return ``sum(weights * fn(shared, *tokens))``, for an ``fn`` with one number per token.

    The arguments are those of ``recomputed``; ``weights`` gets no gradient. The sum's gradient is
    ``d_total`` times the sum of the tiles' gradients. So those are taken at once, nothing is
    computed twice, and ``d_total`` comes too late to save a float16 gradient from underflow.
    """
    if not can_replay():
        return (weights * fn(shared, *tokens)).sum()

    def values_first(*args: Any) -> mx.array:
        # Tiles wait for each other's gradients only. Values left for last would hold their inputs.
        values = fn(*args)
        return with_vjp(lambda same: same, lambda same, d: delayed_until(d, same), values)

    tiles = Tiles(values_first, shared, tokens, tile)
    inputs, key = (list(tokens), arrays_in(shared)), current_key()
    [values], d_tokens, d_params = tiles.vjp(*inputs, key, [weights])
    # A frozen weight's gradient is never computed, so keeping it would keep every tile's arrays.
    d_trained = {i: grad for i, grad in enumerate(d_params) if tiles.trainable[i]}
    # The tiles only replayed the generator. This call, which is never computed, moves it on.
    fn(snapshot(shared), *(array[:1] for array in tokens))

    def backward(total: mx.array, weights: mx.array, inputs: Any, d_total: mx.array) -> Any:
        tokens, params = inputs
        _, _, d_frozen = tiles.vjp(tokens, params, key, [weights])  # computed only if someone asks
        grads = d_tokens, [d_trained.get(i, grad) for i, grad in enumerate(d_frozen)]
        scaled = map_arrays(lambda grad, _: (d_total * grad).astype(grad.dtype), grads)
        return mx.zeros_like(total), mx.zeros_like(weights), scaled

    def plain(_: mx.array, weights: mx.array, inputs: tuple[Arrays, Arrays]) -> mx.array:
        return (weights * tiles.replay(*inputs, key)).sum()

    total = mx.stop_gradient((weights * values).sum())
    return with_vjp(lambda total, *_: total, backward, total, weights, inputs, plain=plain)
