"""Trace one call of a module, on a copy whose projections only note what they are given."""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..backend.autodiff import is_floating
from ..backend.trees import arrays_in, with_arrays
from ..core.linears import logical_shape
from .effects import SideEffect, call_purely
from .expressions import Value, trace


class Linear(NamedTuple):
    """A child that looks like a projection."""

    shape: tuple[int, ...]  # (outputs, inputs), or (experts, outputs, inputs)
    dtypes: tuple[mx.Dtype, ...]  # those that its input is promoted with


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


def linears_of(module: nn.Module) -> dict[str, Linear]:
    """The children of ``module`` that look like projections, by attribute name."""
    children = {name: child for name, child in module.items() if isinstance(child, nn.Module)}
    return {name: linear for name, child in children.items() if (linear := _as_linear(child))}


def probe(
    module: nn.Module, linears: dict[str, Linear], dtype: mx.Dtype, args: Any, kwargs: Any
) -> Probe:
    """What ``module(*args, **kwargs)`` computes, if its projections return ``dtype``.

    The first two arrays are named x and indices. Nothing is evaluated or changed.
    Raises whatever the module raises, or ``SideEffect``.
    """
    given, own = arrays_in((args, kwargs)), arrays_in(module)
    # Parameters are inputs too, so that a trainable number is never taken for a constant.
    names = ["x", "indices", *["an argument"] * len(given)][: len(given)]
    inputs: list[tuple[Hashable, mx.array]] = [
        *zip(names, given, strict=True),
        *(("a parameter", array) for array in own),
        *((output_of(name), mx.array(0, dtype)) for name in linears),
    ]
    calls: list[tuple[str, list[mx.array], tuple[str, ...]]] = []

    def run(*arrays: mx.array) -> list[mx.array]:
        its_args, its_kwargs, twin = with_arrays((args, kwargs, module), arrays)
        for name, symbol in zip(linears, arrays[-len(linears) :], strict=True):
            twin[name].__class__ = _stand_in(twin[name].__class__)
            vars(twin[name])["_probe"] = name, symbol, linears[name].shape[-2], calls
        result = call_purely(lambda: twin(*its_args, **its_kwargs), trusted=_note_call.__code__)
        if not isinstance(result, mx.array):
            raise TypeError(f"it returns a {type(result).__name__}, not an array")
        return [result, *arrays[: len(given)], *(a for _, passed, _ in calls for a in passed)]

    result, *rest = trace(run, inputs, dtype)
    values = iter(rest)
    if [next(values).expression for _ in names] != names:
        raise SideEffect("it changes its argument in place")
    noted = [Call(name, tuple(next(values) for _ in passed), keys) for name, passed, keys in calls]
    return Probe(noted, result, dtype)


def _note_call(self: nn.Module, *arrays: mx.array, **keywords: Any) -> mx.array:
    name, symbol, width, calls = self._probe
    handles = [*map(mx.array.__copy__, arrays)]  # in case they are updated in place later
    calls.append((name, handles, tuple(keywords)))
    x, *indices = arrays
    rows = mx.broadcast_shapes(x.shape[:-1], *[(*i.shape, 1) for i in indices])
    return mx.broadcast_to(symbol, (*rows, width))


@cache
def _stand_in(kind: Any) -> type:
    """A subclass, so that code which asks a projection for its type or weight gets the truth."""
    return type(kind.__name__, (kind,), {"__call__": _note_call})


def _as_linear(module: nn.Module) -> Linear | None:
    """Any module around one matrix, with or without a pair of low-rank ones."""
    holders = [m for m in module.modules() if getattr(m.get("weight"), "ndim", 0) in (2, 3)]
    if len(holders) not in (1, 3):
        return None
    *factors, base = sorted(holders, key=lambda holder: math.prod(_shape(holder)))
    if hasattr(base, "as_linear") or hasattr(base, "stride"):  # an embedding or a convolution
        return None
    *_, outputs, inputs = shape = _shape(base)
    if factors:
        rank = min(_shape(factors[0]))
        if rank >= min(shape) or set(map(_shape, factors)) != {(rank, inputs), (outputs, rank)}:
            return None
    arrays = [base.get(name) for name in ("weight", "scales", "bias")]
    return Linear(shape, tuple(a.dtype for a in arrays if a is not None and is_floating(a)))


def _shape(holder: nn.Module) -> tuple[int, ...]:
    if hasattr(holder, "out_features"):  # BitLinear packs its outputs
        return holder.out_features, holder.weight.shape[-1]
    return logical_shape(holder) if hasattr(holder, "bits") else holder.weight.shape
