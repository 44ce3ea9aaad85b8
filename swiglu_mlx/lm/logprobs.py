"""Each target's log-probability, with the logits of only one tile of tokens alive at a time."""

import warnings
from functools import cache

import mlx.core as mx
import mlx.nn as nn

from ..backend import device

# The vocabulary is wide, so few rows keep a GPU busy, and fewer a CPU.
GPU_TILE_TOKENS = 256
CPU_TILE_TOKENS = 128


def least_tile_tokens() -> int:
    return GPU_TILE_TOKENS if device.gpu_backend() else CPU_TILE_TOKENS


def fill_ignored(rows: mx.array, targets: mx.array, counted: mx.array) -> tuple[mx.array, mx.array]:
    """``rows`` and ``targets``, with the first counted token in place of each ignored one.

    Multiplying by a mask is not enough: logits may overflow there, and 0 times infinity is NaN.
    """
    first, any_counted = mx.argmax(counted), counted.any()
    row = mx.where(any_counted, mx.stop_gradient(rows[first]), 0)
    target = mx.where(any_counted, targets[first], 0)
    return mx.where(counted[:, None], rows, row), mx.where(counted, targets, target)


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    """Each row's cross-entropy in float32, or NaN if its target is not in the vocabulary."""
    known = (targets >= 0) & (targets < logits.shape[-1])
    targets = mx.where(known, targets, 0)  # MLX would read outside the logits
    return _plain_cross_entropy(logits, targets) * mx.where(known, 1.0, mx.nan)


def _plain_cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    return nn.losses.cross_entropy(logits, targets).astype(mx.float32)


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
