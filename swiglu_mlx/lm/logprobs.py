"""Each target's log-probability, with the logits of only one tile of tokens alive at a time."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from .. import device
from ..core.recompute import default_tile, recomputed
from ..proof.per_token import NotPerToken
from ..transforms.autodiff import is_floating, vjp_of_floats, with_vjp
from ..transforms.switches import short_of_memory
from ..transforms.trees import trainable_arrays
from .head import UNTILED, Head, as_head

Loss = Callable[[mx.array, mx.array], mx.array]  # of each row of logits, given its target


def token_logprobs(head: Callable[..., mx.array], hidden: mx.array, targets: mx.array) -> mx.array:
    """``log_softmax(head(hidden))`` at each of ``targets``, a tile of tokens at a time.

    If tiling might change the result, this warns once and runs ``head`` once, on all of ``hidden``.

    Args:
        head: An embedding, whose ``as_linear`` is used. Or a module, or a method of one, that maps
            each token's hidden state to its logits.
        hidden: Hidden states, (..., width).
        targets: Token ids, (...). A negative one, such as -100, is ignored: it gives 0 and no
            gradient. One beyond the vocabulary gives NaN.

    Returns:
        The log-probabilities in float32, in the shape of ``targets``.
    """
    _check_arguments(head, hidden, targets)
    head = getattr(head, "as_linear", head)
    logits = _whole_logits(head, hidden)  # never evaluated unless the head cannot be tiled
    if targets.size == 0:
        return mx.zeros(targets.shape)
    try:
        tiled, states = as_head(head, hidden, least_tile_tokens()), hidden
    except NotPerToken as reason:
        name = getattr(head, "__qualname__", type(head).__qualname__)
        warn_if_large(logits, f"token_logprobs holds all the logits of {name}: {reason}.")
        tiled, states = UNTILED, logits
    counted = targets.flatten() >= 0
    rows, ids = fill_ignored(states.reshape(targets.size, -1), targets.flatten(), counted)
    tile = tile_tokens(tiled, len(rows), logits.shape[-1])
    losses = losses_in_tiles(tiled, _cross_entropy_with_jvp, rows, ids, tile)
    return mx.where(counted, -losses, 0).reshape(targets.shape)


def least_tile_tokens() -> int:
    return device.traits().min_head_tile_tokens


def tile_tokens(head: Head, tokens: int, vocabulary: int) -> int:
    """How many of ``tokens`` to give ``head`` at once."""
    if head is UNTILED:
        return tokens
    traits = device.traits()
    trained = sum(array.size for array in trainable_arrays(head.params))
    least = max(traits.min_head_tile_tokens, traits.trained_head_tile_ratio * trained // vocabulary)
    tile = default_tile(tokens, vocabulary, None, least)
    return tile if short_of_memory.is_on() or tokens > traits.tiles_in_flight * tile else tokens


def losses_in_tiles(head: Head, loss: Loss, rows: mx.array, targets: mx.array, tile: int) -> Any:
    """The ``loss`` of each row. If tiled, the head runs again in the backward pass."""

    def losses(params: Any, rows: mx.array, targets: mx.array) -> mx.array:
        head.check()
        return row_losses(head, loss, params, rows, targets)

    if tile >= len(rows):
        return row_losses(head, loss, head.params, rows, targets)
    return recomputed(losses, head.params, rows, targets, tile=tile)


def row_losses(head: Head, loss: Loss, params: Any, rows: mx.array, targets: mx.array) -> mx.array:
    """The ``loss`` of each row's logits, or NaN if its target is not in the vocabulary."""
    logits = head.logits(params, rows)
    in_range = (targets >= 0) & (targets.astype(mx.int64) < logits.shape[-1])
    targets = mx.stop_gradient(mx.where(in_range, targets, 0))  # MLX would read outside the logits
    return loss(logits, targets) * mx.where(in_range, 1.0, mx.nan)


def fill_ignored(rows: mx.array, targets: mx.array, counted: mx.array) -> tuple[mx.array, mx.array]:
    """``rows`` and ``targets``, with the first counted token in place of each ignored one.

    Multiplying by a mask is not enough: logits may overflow there, and 0 times infinity is NaN.
    """
    first, any_counted = mx.argmax(counted), counted.any()
    row = mx.where(any_counted, mx.stop_gradient(rows[first]), 0)
    target = mx.where(any_counted, targets[first], 0)
    return mx.where(counted[:, None], rows, row), mx.where(counted, targets, target)


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    """Each row's cross-entropy in float32. Where it is fused it has a gradient, but no jvp."""
    return (mx.fast.cross_entropy if device.traits().has_fused_loss else _unfused)(logits, targets)


def _cross_entropy_with_jvp(logits: mx.array, targets: mx.array) -> mx.array:
    """``cross_entropy`` for the value and its gradient, and ordinary ops for all beyond them."""
    if not device.traits().has_fused_loss:
        return _unfused(logits, targets)
    return with_vjp(cross_entropy, _fused_backward, logits, targets, plain=_unfused)


def _unfused(logits: mx.array, targets: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return mx.logsumexp(logits, -1) - mx.take_along_axis(logits, targets[:, None], -1).squeeze(-1)


def _fused_backward(logits: mx.array, targets: mx.array, d_losses: mx.array) -> Any:
    """The GPU's kernel for the gradient, which has no derivatives of its own."""
    fused, unfused = partial(_logits_gradient, cross_entropy), partial(_logits_gradient, _unfused)

    def backward(logits: mx.array, targets: mx.array, d_losses: mx.array, d_out: mx.array) -> Any:
        return vjp_of_floats(lambda args: [unfused(*args)], [logits, targets, d_losses], [d_out])[1]

    d_logits = with_vjp(fused, backward, logits, targets, d_losses, plain=unfused)
    return d_logits, mx.zeros_like(targets)


def _logits_gradient(loss: Loss, logits: mx.array, targets: mx.array, d_losses: mx.array) -> Any:
    _, [d_logits, _] = vjp_of_floats(lambda args: [loss(*args)], [logits, targets], [d_losses])
    return d_logits


def warn_if_large(logits: mx.array, message: str) -> None:
    """Warn once that ``logits`` are held whole, unless they are too few to be tiled anyway."""
    if logits.size >= 2 * least_tile_tokens() * logits.shape[-1]:
        _warn_once(message)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _whole_logits(head: Callable[..., mx.array], hidden: mx.array) -> mx.array:
    try:
        logits = head(hidden)
    except ValueError as error:
        raise ValueError(
            f"Expected hidden states that head accepts, received shape {hidden.shape}: {error}"
        ) from error
    if not isinstance(logits, mx.array):
        raise TypeError(f"Expected head to return an mx.array, received {type(logits).__name__}.")
    if logits.ndim != hidden.ndim or logits.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"Expected head to return a row of logits for each row of {hidden.shape}, "
            f"received shape {logits.shape}."
        )
    return logits


def _check_arguments(head: Any, hidden: Any, targets: Any) -> None:
    if not callable(head):
        raise TypeError(f"Expected head to be a module, received {type(head).__name__}.")
    for name, value in {"hidden": hidden, "targets": targets}.items():
        if not isinstance(value, mx.array):
            raise TypeError(f"Expected {name} to be an mx.array, received {type(value).__name__}.")
    if hidden.ndim == 0 or not is_floating(hidden):
        raise ValueError(
            "Expected hidden to be floating, of shape (..., width), "
            f"received {hidden.dtype} of shape {hidden.shape}."
        )
    if targets.shape != hidden.shape[:-1] or not mx.issubdtype(targets.dtype, mx.integer):
        raise ValueError(
            f"Expected targets to be integer token ids of shape {hidden.shape[:-1]}, "
            f"received {targets.dtype} of shape {targets.shape}."
        )
