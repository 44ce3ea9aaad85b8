"""What a function of arrays computes, as expressions that are equal when the maths is the same.

The order of the terms in a sum or product does not count, nor do broadcasts, nor casts that lose
nothing. An expression is a name, a number, or a ``Formula``.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from ..transforms.autodiff import is_floating
from .graph import Op, names, stops_before, trace

_RESHAPES = {"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"}


class Formula(NamedTuple):
    """An op applied to expressions."""

    name: str
    operands: tuple[Hashable, ...] | frozenset[tuple[Hashable, int]]  # with counts, if unordered
    arguments: Hashable = None


class Value(NamedTuple):
    """One result of a function."""

    expression: Hashable
    shape: tuple[int, ...]
    dtype: mx.Dtype
    stops: int = 0  # uses of stop_gradient, which the expression does not show


def results_of(
    fn: Callable[..., list[mx.array]],
    inputs: Sequence[tuple[Hashable, mx.array]],
    precision: mx.Dtype,
) -> list[Value]:
    """The results of ``fn``, in terms of the names of its ``inputs``, which are (name, array).

    Casts to ``precision`` or wider are left out.
    """
    stops: list[int] = []

    def counting_stops(*arrays: mx.array) -> list[mx.array]:
        outputs = fn(*arrays)
        # Indices have no gradient to stop.
        idle = set().union(*(stops_before(array) for array in outputs if not is_floating(array)))
        stops.extend(len(stops_before(array) - idle) for array in outputs)
        return outputs

    graph = trace(counting_stops, [array for _, array in inputs])
    expressions = dict(zip(names(graph.inputs), (name for name, _ in inputs), strict=True))
    for name, array in graph.constants.items():
        expressions[name] = array.item() if array.ndim == 0 else "an array"
    for op in graph.ops:
        operands = [expressions[node.name] for node in op.inputs]
        for position, node in enumerate(op.outputs):
            expressions[node.name] = _expression(op, operands, position, precision)
    return [
        Value(expressions[node.name], node.shape, node.dtype, count)
        for node, count in zip(graph.outputs, stops, strict=True)
    ]


def columns(source: Hashable, start: int, stop: int) -> Formula:
    """The expression for ``source[..., start:stop]``."""
    return Formula("Slice", (source,), (start, stop))


def parts(expression: Hashable) -> set[Hashable]:
    """The names, the numbers and the kinds of op in an expression."""
    found: set[Hashable] = set()
    seen, waiting = set(), [expression]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, Formula):
            found.add(part)
        elif id(part) not in seen:
            seen.add(id(part))
            found.add(part.name)
            waiting.extend(_operands(part))
    return found


def _expression(op: Op, operands: list[Hashable], position: int, precision: mx.Dtype) -> Hashable:
    """The expression for the output of ``op`` at ``position``."""
    _, shape, dtype = op.outputs[position]
    first = operands[0] if operands else None
    if op.name == "Broadcast" or (op.name == "AsType" and _is_as_wide(dtype, precision)):
        return first
    if op.name in ("Add", "Multiply"):
        terms = Counter(term for operand in operands for term in _terms(op.name, operand))
        return Formula(op.name, frozenset(terms.items()))
    if op.name in _RESHAPES:
        return Formula("Reshape", tuple(_terms("Reshape", first)), shape)
    if op.name in ("Slice", "Split") and shape[:-1] == op.inputs[0].shape[:-1]:
        if op.name == "Split":
            start = sum(piece.shape[-1] for piece in op.outputs[:position])
            return columns(first, start, start + shape[-1])
        starts, _, strides = op.arguments
        if set(strides) == {1}:
            return columns(first, starts[-1], starts[-1] + shape[-1])
    return Formula(op.name, tuple(operands), (repr(op.arguments), position))


def _is_as_wide(dtype: mx.Dtype, precision: mx.Dtype) -> bool:
    return dtype == precision or (mx.issubdtype(dtype, mx.floating) and dtype.size > precision.size)


def _terms(name: str, expression: Hashable) -> Iterator[Hashable]:
    """The operands of ``expression`` if it is the op ``name``, so that (a + b) + c is flat."""
    if isinstance(expression, Formula) and expression.name == name:
        yield from _operands(expression)
    else:
        yield expression


def _operands(formula: Formula) -> Iterator[Hashable]:
    if isinstance(formula.operands, frozenset):
        return Counter(dict(formula.operands)).elements()
    return iter(formula.operands)
