"""Compile a function of a model for a bounded number of shapes, and notice changes to the model."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend.trees import arrays_in

# Each compiled shape keeps its graph and some GPU buffers, and too many buffers end a run.
MAX_SHAPES = 96

_PLAIN = {bool, int, float, str, type(None)}


class Compiled:
    """``fn(*arrays)``, which reads ``model``. It is valid for as long as ``outline(model)`` holds.

    The latest ``MAX_SHAPES`` shapes stay compiled. A model that reads values runs uncompiled.
    """

    def __init__(self, fn: Callable[..., Any], model: nn.Module) -> None:
        self._fn = fn
        self._compiles = True
        self._compiled_for = lru_cache(MAX_SHAPES)(lambda shapes: _compile(fn, model))

    def __call__(self, *args: Any) -> Any:
        if self._compiles:
            try:
                return self._compiled_for(tuple(array.shape for array in arrays_in(args)))(*args)
            except BaseException as error:
                self._compiled_for.cache_clear()  # MLX has kept the trace that failed
                if not isinstance(error, (ValueError, RuntimeError)):
                    raise
        result = self._fn(*args)  # an error that was not due to compiling comes again
        self._compiles = False
        return result


def _compile(fn: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """``fn``, compiled. An error, or Ctrl-C, is carried around ``mx.compile``: passing through,
    it would leave placeholders in the model and in the random state."""
    errors: list[BaseException] = []
    state = [model.state, mx.random.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def traced(*args: Any) -> Any:
        try:
            return fn(*args)
        except BaseException as error:
            errors.append(error)

    def call(*args: Any) -> Any:
        result = traced(*args)
        if errors:
            raise errors.pop()
        return result

    return call


def outline(value: Any) -> Any:
    """What a trace takes for granted about a model: all but the numbers in its arrays."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, mx.array):
        return value.shape, value.dtype
    if isinstance(value, nn.Module):
        # Freezing, modes and options are attributes. patch and checkpointing replace __call__.
        parts = [*value.values(), *vars(value).values()]
        return type(value), type(value).__call__, [*value, *vars(value)], list(map(outline, parts))
    if isinstance(value, dict):
        return list(value), list(map(outline, value.values()))
    if isinstance(value, (list, tuple)):
        return list(map(outline, value))
    if isinstance(value, set):
        return set(value)
    # A config, say. Its parts are compared by identity, and held so that no id is used again.
    parts = [value, *getattr(value, "__dict__", {}).values()]
    return list(map(id, parts)), parts
