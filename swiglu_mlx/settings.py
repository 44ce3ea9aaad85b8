"""The options of a gated MLP, and the checks on what users pass."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .gate import ACTIVATIONS
from .transforms.autodiff import is_floating
from .transforms.switches import differentiating, recomputing


def expects_gradient(module: nn.Module) -> bool:
    """Whether a call of ``module`` made now should prepare for a backward pass."""
    return module.training or differentiating.is_on()


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"Expected {name} to be a positive integer, received {value!r}.")
    return int(value)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"Expected {name} to be True or False, received {value!r}.")


def check_floating(name: str, array: mx.array) -> None:
    if not isinstance(array, mx.array):
        kind = type(array)
        raise TypeError(
            f"Expected an mx.array for {name}, received {kind.__module__}.{kind.__name__}."
        )
    if not is_floating(array):
        raise TypeError(f"Expected a floating-point {name}, received {array.dtype}.")


@dataclass(frozen=True)  # a tuple or a dict would join the state of the module that holds it
class Settings:
    activation: str = "silu"
    recompute: bool = False
    tile_tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.activation, str) or self.activation not in ACTIVATIONS:
            raise ValueError(
                f"Expected activation to be one of {', '.join(ACTIVATIONS)}, "
                f"received {self.activation!r}."
            )
        check_flag("recompute", self.recompute)
        if self.tile_tokens is not None:
            positive_integer("tile_tokens", self.tile_tokens)
            if not self.recompute:
                raise ValueError(
                    f"Expected recompute=True with tile_tokens={self.tile_tokens}, received "
                    "recompute=False: only that mode works in tiles."
                )

    def recomputes(self) -> bool:
        """Whether a call made now holds only its input."""
        return self.recompute or recomputing.is_on()
