"""The language-model loss, with the logits of only one tile of tokens alive at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..proof.per_token import NotPerToken
from ..settings import expects_gradient
from ..transforms.trees import trainable_arrays
from .head import UNTILED, Head, find_head, without_blocks
from .logprobs import (
    cross_entropy,
    fill_ignored,
    least_tile_tokens,
    losses_in_tiles,
    row_losses,
    tile_tokens,
    warn_if_large,
)
from .trunk import run_recording
from .weighted_sum import weighted_sum

Lengths = mx.array | Sequence[Sequence[int]] | Sequence[int] | None

# The largest weight of a token inside a tile, as a loss scale of 65,536 gives at 2,048 tokens.
# Float16 then keeps probabilities down to 1e-9, and has room for the head to amplify 2,000 times.
TILE_WEIGHT = 32
_REMEDY = "To tile it, pass its head and hidden states to token_logprobs(head, hidden, targets)."


def lm_loss(
    model: nn.Module, batch: mx.array, lengths: Lengths = None, *, weights: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """The mean cross-entropy of each next token. It stands in for mlx-lm's ``default_loss``.

    The model's output head runs a tile of tokens at a time. If that might change the result, this
    warns once and uses the whole logits.

    Args:
        model: Maps token ids, (batch, length), to logits, (batch, length, vocabulary).
        batch: Token ids, (batch, length + 1).
        lengths: The first and the last position to predict in each sequence, (batch, 2), or in
            all of them, (2,). Default: every position.
        weights: What to multiply the loss of predicting each token of ``batch`` by: booleans, or
            numbers of either sign. A token whose weight is 0 does not count. Default: 1.

    Returns:
        The loss in float32, and the number of tokens that count. With none, the loss is 0.
    """
    bounds = checked_bounds(batch, lengths, weights).reshape(-1, 2)
    position = mx.arange(1, batch.shape[1])
    within = (bounds[:, :1] <= position) & (position <= bounds[:, 1:])
    given = mx.ones(batch.shape) if weights is None else weights.astype(mx.float32)
    weights = mx.where(within, given[:, 1:], 0)
    count = (weights != 0).sum()
    return weighted_loss(model, batch[:, :-1], batch[:, 1:], weights / mx.maximum(count, 1)), count


def checked_bounds(batch: mx.array, lengths: Lengths, weights: mx.array | None) -> mx.array:
    """Check the arguments of ``lm_loss``, and return ``lengths`` as an array. It runs no op."""
    if not isinstance(batch, mx.array):
        raise TypeError(f"Expected batch to be an mx.array, received {type(batch).__name__}.")
    if batch.ndim != 2 or not mx.issubdtype(batch.dtype, mx.integer) or batch[:, 1:].size == 0:
        raise ValueError(
            "Expected batch to be integer token ids of shape (batch, length), with a length of at "
            f"least 2, received {batch.dtype} of shape {batch.shape}."
        )
    if not isinstance(weights, mx.array | None):
        raise TypeError(f"Expected weights to be an mx.array, received {type(weights).__name__}.")
    if weights is not None and weights.shape != batch.shape:
        raise ValueError(
            f"Expected weights of shape {batch.shape}, like batch, received {weights.shape}."
        )
    size, length = batch.shape
    given: Any = [1, length - 1] if lengths is None else lengths
    bounds = given if isinstance(given, mx.array) else mx.array(given)
    if bounds.shape not in ((size, 2), (1, 2), (2,)):
        raise ValueError(f"Expected lengths of shape {(size, 2)} or (2,), received {bounds.shape}.")
    return bounds


def weighted_loss(
    model: nn.Module,
    ids: mx.array,
    targets: mx.array,
    weights: mx.array,
    positions: mx.array | None = None,
    cache: Any = None,
) -> mx.array:
    """The sum of ``weights`` times each target's cross-entropy under ``model(ids)``, in float32.

    ``targets`` and ``weights`` have the shape of ``ids``. Given ``positions``, indices into the
    flattened ``ids``, they have its shape, and the head runs only there.
    """
    weights = mx.stop_gradient(weights.flatten().astype(mx.float32))
    head, rows, targets, tile = _scored_rows(model, ids, targets, weights != 0, positions, cache)
    if tile >= len(rows) or not expects_gradient(model) or _trains_in_float16(head):
        return (weights * losses_in_tiles(head, cross_entropy, rows, targets, tile)).sum()
    # Each tile's gradient is taken at once, so nothing runs twice. The caller's loss scale then
    # comes too late to save float16 from underflow, so the tiles have their own.
    scale = _tile_scale(weights)
    losses = partial(row_losses, head, cross_entropy)
    total = weighted_sum(losses, head.params, rows, targets, weights=scale * weights, tile=tile)
    return total / scale


def token_losses(
    model: nn.Module,
    ids: mx.array,
    targets: mx.array,
    counted: mx.array,
    positions: mx.array | None = None,
    cache: Any = None,
) -> mx.array:
    """The cross-entropies that ``weighted_loss`` sums, flat. Only ``counted`` ones are right."""
    head, rows, targets, tile = _scored_rows(model, ids, targets, counted, positions, cache)
    return losses_in_tiles(head, cross_entropy, rows, targets, tile)


def run_up_to_head(
    model: nn.Module, ids: mx.array, cache: Any = None
) -> tuple[Head, mx.array, int]:
    """The model's head, its input, and the size of the vocabulary.

    If the head cannot be tiled, those are ``UNTILED`` and the logits.
    """
    before = without_blocks(model)
    # These logits are never evaluated unless the head cannot be tiled.
    logits, trunk_results = run_recording(model, ids, cache)
    _check_logits(model, logits, ids)
    vocabulary = logits.shape[-1]
    try:
        match trunk_results:
            case [mx.array() as hidden] if hidden.shape[:-1] == ids.shape:
                return find_head(model, before, hidden, least_tile_tokens()), hidden, vocabulary
        raise NotPerToken("no submodule runs model.layers once and returns the hidden states")
    except NotPerToken as reason:
        warn_if_large(
            logits,
            f"lm_loss holds all the logits of {type(model).__module__}.{type(model).__name__}, "
            f"as mlx-lm does. Its output head cannot be tiled: {reason}. {_REMEDY}",
        )
        return UNTILED, logits, vocabulary


def _scored_rows(
    model: nn.Module,
    ids: mx.array,
    targets: mx.array,
    counted: mx.array,
    positions: mx.array | None,
    cache: Any,
) -> tuple[Head, mx.array, mx.array, int]:
    """The head, the rows to give it, their targets, and how many rows to give it at once."""
    head, states, vocabulary = run_up_to_head(model, ids, cache)
    rows = states.flatten(0, 1)
    if positions is not None:
        rows = mx.take(rows, positions.flatten(), axis=0)
    rows, targets = fill_ignored(rows, targets.flatten(), counted.flatten())
    return head, rows, targets, tile_tokens(head, len(rows), vocabulary)


def _trains_in_float16(head: Head) -> bool:
    """Such a weight's gradient sums many rows, and could overflow at the tiles' own scale."""
    trained = trainable_arrays(head.params)
    return any(array.dtype == mx.float16 for array in trained)


def _tile_scale(weights: mx.array) -> mx.array:
    """A power of two, which rounds nothing, that takes the largest weight near ``TILE_WEIGHT``."""
    largest = mx.abs(weights).max()
    exponent = mx.ceil(mx.log2(mx.where(largest > 0, largest, 1)))
    return TILE_WEIGHT / 2**exponent


def _check_logits(model: nn.Module, logits: Any, ids: mx.array) -> None:
    expected = f"Expected {type(model).__name__} to return an array of logits for each token"
    if not isinstance(logits, mx.array):
        raise TypeError(f"{expected}, received {type(logits).__name__}. {_REMEDY}")
    if logits.shape[:-1] != ids.shape:
        raise ValueError(f"{expected} of {ids.shape}, received shape {logits.shape}. {_REMEDY}")
