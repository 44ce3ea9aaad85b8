"""Compile a function of a model for a bounded number of shapes, and notice changes to the model."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.trees import arrays_in

# Each compiled shape keeps its graph and some GPU buffers, and too many buffers end a run.
MAX_SHAPES = 96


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
