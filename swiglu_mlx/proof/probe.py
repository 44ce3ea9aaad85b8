"""Trace one call of a module, on a copy whose projections only note what they are given."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..transforms.calls import as_original, intercepting
from ..transforms.trees import arrays_in, snapshot, with_arrays
from .effects import call_purely, call_without_drawing
from .expressions import Value, results_of
from .projections import LinearShape

PARAMETER = "a parameter"  # the name of each of the module's own arrays


class Call(NamedTuple):
    """One use of a projection, whose result the expressions name ``output_of(name)``."""

    name: str
    arguments: tuple[Value, ...]
    keywords: tuple[str, ...]


class Probe(NamedTuple):
    calls: list[Call]
    result: Value
    dtype: mx.Dtype  # of what the projections return


def output_of(name: str) -> str:
    return f"{name}(...)"


def probe(
    module: nn.Module, linears: dict[str, LinearShape], dtype: mx.Dtype, args: Any, kwargs: Any
) -> Probe:
    """What ``module(*args, **kwargs)`` computes, if its projections return ``dtype``.

    The first two arrays are named x and indices. Nothing is evaluated or changed.
    Raises whatever the module raises, or ``SideEffect``.
    """
    given = arrays_in((args, kwargs))
    names = ["x", "indices", *["an argument"] * len(given)]
    # Parameters are inputs too, so that a trainable number is never taken for a constant.
    inputs: list[tuple[Hashable, mx.array]] = [
        *zip(names, given, strict=False),
        *((PARAMETER, array) for array in arrays_in(module)),
        *((output_of(name), mx.array(0, dtype)) for name in linears),
    ]
    notes: list[tuple[str, list[mx.array], tuple[str, ...]]] = []

    def run_copy(*arrays: mx.array) -> list[mx.array]:
        its_args, its_kwargs, twin = with_arrays((args, kwargs, as_original(module)), arrays)
        outputs = dict(zip(linears, arrays[-len(linears) :], strict=True))
        name_of = {id(twin[name]): name for name in linears}

        def stand_in(_: Any, projection: nn.Module, *passed: mx.array, **keywords: Any) -> mx.array:
            """Note the call, and return an array that has the right shape and is known by name."""
            name = name_of[id(projection)]
            notes.append((name, snapshot(list(passed)), tuple(keywords)))
            x, *indices = passed
            rows = mx.broadcast_shapes(x.shape[:-1], *[(*i.shape, 1) for i in indices])
            return mx.broadcast_to(outputs[name], (*rows, linears[name].shape[-2]))

        with intercepting([twin[name] for name in linears], stand_in):
            result = call_purely(twin, *its_args, **its_kwargs)
        if not isinstance(result, mx.array):
            raise TypeError(f"it returns a {type(result).__name__}, not an array")
        return [result, *(array for _, passed, _ in notes for array in passed)]

    values = iter(call_without_drawing(lambda: results_of(run_copy, inputs, dtype)))
    result = next(values)
    calls = [Call(name, tuple(next(values) for _ in passed), keys) for name, passed, keys in notes]
    return Probe(calls, result, dtype)
