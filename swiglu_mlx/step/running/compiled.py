"""Compile a function of a model for a bounded number of shapes."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..planning.shapes import MAX_SHAPES, Shape
from .generators import HostGenerators


class Compiled:
    """``fn(shape, *arrays)``, which reads ``model``. It is valid while ``outline(model)`` holds.

    The latest ``MAX_SHAPES`` shapes stay compiled. A model runs uncompiled if it reads values, or
    draws from the random numbers of Python or NumPy.
    """

    def __init__(
        self, fn: Callable[..., Any], model: nn.Module, generators: HostGenerators, enabled: bool
    ) -> None:
        self._fn, self._generators, self._enabled = fn, generators, enabled
        self._compiled_for = lru_cache(MAX_SHAPES)(
            lambda shape: _compile(partial(fn, shape), model)
        )

    def __call__(self, shape: Shape, *args: Any) -> Any:
        if self._enabled:
            try:
                before = self._generators.state()
                result = self._compiled_for(shape)(*args)
                # If the trace drew a number, this result is valid, but later calls would repeat it.
                self._enabled = self._generators.state() == before
                return result
            except BaseException as error:
                self._compiled_for.cache_clear()  # MLX has kept the trace that failed
                if not isinstance(error, (ValueError, RuntimeError)):
                    raise
        result = self._fn(shape, *args)  # an error that was not due to compiling comes again
        self._enabled = False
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
