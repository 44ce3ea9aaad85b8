"""Every use of MLX's private state."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn


def generator_state() -> mx.array:
    """The state of this thread's global generator. Each draw replaces it with a new array."""
    return mx.random.state[0]  # type: ignore[index]


def overwrite_generator_state(key: mx.array) -> None:
    # The state cannot be assigned, only overwritten in place. A draw first gives it a new array,
    # so that one which a caller has kept is not changed.
    mx.random.bernoulli()
    generator_state()[...] = key


def dropout_keep(dropout: nn.Dropout) -> Any:
    """The chance that ``dropout`` keeps an element now, or None if MLX stores that elsewhere."""
    return getattr(dropout, "_p_1", None) if dropout.training else 1


def set_training(module: nn.Module, training: bool) -> None:
    """Set one module's mode. ``train()`` does more: it makes a QQLinear dequantize its weight."""
    module._training = training
