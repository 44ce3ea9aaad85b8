"""The language-model loss, with the logits of only one tile of tokens alive at a time."""

import threading
import warnings
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend import device
from ..core.recompute import default_tile, recomputed, weighted_sum
from ..proof.per_token import NotPerToken
from .head import Head, find_head, hidden_states, run_recording

# The vocabulary is wide, so few rows keep a GPU busy, and fewer a CPU.
GPU_TILE_TOKENS = 256
CPU_TILE_TOKENS = 128
_DIVERTING = threading.RLock()  # a model's trunk is diverted while it is recorded


def lm_loss(model: nn.Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """The mean cross-entropy of each next token. It stands in for mlx-lm's ``default_loss``.

    The model's output head runs a tile of tokens at a time. If that might change the result, this
    warns once and uses the whole logits.

    Args:
        model: Maps token ids, (batch, length), to logits, (batch, length, vocabulary).
        batch: Token ids, (batch, length + 1).
        lengths: The first and the last position to predict in each sequence, (batch, 2).

    Returns:
        The loss in float32, and the number of tokens that it covers.
    """
    _check_shapes(batch, lengths)
    ids, targets = batch[:, :-1], batch[:, 1:]
    position, lengths = mx.arange(1, batch.shape[1]), mx.array(lengths)
    counted = (lengths[:, :1] <= position) & (position <= lengths[:, 1:])
    count = counted.sum()
    least = least_tile_tokens()
    with _DIVERTING:
        # These logits are never evaluated unless they turn out to be needed.
        logits, trunk_results = run_recording(model, ids)
        split = _split(model, trunk_results, logits, least) if ids.size >= 2 * least else None
    if split is None:
        return (_cross_entropy(logits, targets) * counted).sum() / count, count
    head, hidden = split
    tile = default_tile(ids.size, logits.shape[-1], head.weights, least)
    return _tiled(head, hidden, targets, counted / count, tile, model.training), count


def least_tile_tokens() -> int:
    return GPU_TILE_TOKENS if device.gpu_backend() else CPU_TILE_TOKENS


def _split(
    model: nn.Module, trunk_results: list[Any], logits: mx.array, tile: int
) -> tuple[Head, mx.array] | None:
    try:
        hidden = hidden_states(trunk_results, logits)
        return find_head(model, hidden, tile), hidden
    except NotPerToken as reason:
        _warn_once(
            f"lm_loss holds all the logits of {type(model).__module__}.{type(model).__name__}, "
            f"as mlx-lm does. Its output head cannot be tiled: {reason}."
        )
        return None


def _tiled(
    head: Head, hidden: mx.array, targets: mx.array, shares: mx.array, tile: int, training: bool
) -> mx.array:
    def losses(weights: Any, rows: mx.array, targets: mx.array) -> mx.array:
        return _cross_entropy(head.logits(weights, rows), targets)

    tokens = hidden.flatten(0, 1), targets.flatten()
    # A loss scale must reach float16 gradients before they are rounded.
    if training and hidden.dtype != mx.float16:
        return weighted_sum(losses, head.weights, *tokens, weights=shares.flatten(), tile=tile)
    return (recomputed(losses, head.weights, *tokens, tile=tile) * shares.flatten()).sum()


def _cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    return nn.losses.cross_entropy(logits, targets).astype(mx.float32)


def _check_shapes(batch: mx.array, lengths: mx.array) -> None:
    if batch.ndim != 2 or not mx.issubdtype(batch.dtype, mx.integer):
        raise ValueError(
            "Expected batch to be integer token ids of shape (batch, length), "
            f"received {batch.dtype} of shape {batch.shape}."
        )
    if lengths.shape not in ((len(batch), 2), (1, 2)):
        raise ValueError(f"Expected lengths of shape {(len(batch), 2)}, received {lengths.shape}.")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
