"""What a function of arrays computes, as expressions that are equal when the maths is the same.

Nothing is evaluated. The order of the terms in a sum or product does not count, nor do
broadcasts, nor casts that lose nothing. An expression is a name, a number, or an ``Op``.
"""

import io
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

_RESHAPES = {"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"}


class Op(NamedTuple):
    name: str
    operands: tuple[Hashable, ...] | frozenset[tuple[Hashable, int]]  # with counts, if unordered
    arguments: Hashable = None


class Value(NamedTuple):
    expression: Hashable
    shape: tuple[int, ...]
    dtype: mx.Dtype
    stops: int = 0  # uses of stop_gradient, which the expression does not show


def trace(
    fn: Callable[..., list[mx.array]],
    inputs: Sequence[tuple[Hashable, mx.array]],
    precision: mx.Dtype,
) -> list[Value]:
    """The results of ``fn``, in terms of the names of its ``inputs``.

    Casts to ``precision`` or wider are left out. Raises if ``fn`` reads an input's value.
    """
    names = [name for name, _ in inputs]
    stops: list[int] = []

    def counted(*arrays: mx.array) -> list[mx.array]:
        outputs = fn(*arrays)
        indices = {"indices": arrays[names.index("indices")]} if "indices" in names else {}
        stops.extend(_count_stops(output, indices) for output in outputs)
        return outputs

    events: list[dict[str, Any]] = []
    mx.export_function(events.append, counted, *(array for _, array in inputs))
    header = {event["type"]: event for event in events}
    found: dict[str, Hashable] = {
        label: array.item() if array.ndim == 0 else "an array"
        for label, array in header["constants"]["constants"]
    }
    for (label, *_), name in zip(header["inputs"]["inputs"], names, strict=True):
        found[label] = name
    for event in events:
        if event["type"] == "primitive":
            operands = [found[label] for label, *_ in event["inputs"]]
            for position, (label, *_) in enumerate(event["outputs"]):
                found[label] = _expression(event, operands, position, precision)
    return [
        Value(found[label], tuple(shape), dtype, count)
        for (label, shape, dtype), count in zip(header["outputs"]["outputs"], stops, strict=True)
    ]


def columns(source: Hashable, start: int, stop: int) -> Op:
    """The expression for ``source[..., start:stop]``."""
    return Op("Slice", (source,), (start, stop))


def parts(expression: Hashable) -> set[Hashable]:
    """The names, the numbers and the kinds of op in an expression."""
    found: set[Hashable] = set()
    seen, waiting = set(), [expression]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, Op):
            found.add(part)
        elif id(part) not in seen:
            seen.add(id(part))
            found.add(part.name)
            waiting.extend(_operands(part))
    return found


def _expression(
    event: dict[str, Any], operands: list[Hashable], position: int, precision: mx.Dtype
) -> Hashable:
    name, arguments = event["name"], event["arguments"]
    _, shape, dtype = event["outputs"][position]
    first = operands[0] if operands else None
    if name == "Broadcast" or (name == "AsType" and _holds(dtype, precision)):
        return first
    if name in ("Add", "Multiply"):
        terms = Counter(term for operand in operands for term in _terms(name, operand))
        return Op(name, frozenset(terms.items()))
    if name in _RESHAPES:
        return Op("Reshape", tuple(_terms("Reshape", first)), tuple(shape))
    if name in ("Slice", "Split") and shape[:-1] == event["inputs"][0][1][:-1]:
        if name == "Split":
            start = sum(piece[-1] for _, piece, _ in event["outputs"][:position])
            return columns(first, start, start + shape[-1])
        starts, _, strides = arguments
        if set(strides) == {1}:
            return columns(first, starts[-1], starts[-1] + shape[-1])
    return Op(name, tuple(operands), (repr(arguments), position))


def _holds(dtype: mx.Dtype, precision: mx.Dtype) -> bool:
    return dtype == precision or (mx.issubdtype(dtype, mx.floating) and dtype.size > precision.size)


def _terms(name: str, expression: Hashable) -> Iterator[Hashable]:
    if isinstance(expression, Op) and expression.name == name:
        yield from _operands(expression)
    else:
        yield expression


def _operands(op: Op) -> Iterator[Hashable]:
    if isinstance(op.operands, frozenset):
        return Counter(dict(op.operands)).elements()
    return iter(op.operands)


def _count_stops(output: mx.array, indices: dict[str, mx.array]) -> int:
    # Export drops stop_gradient, but a drawing of the graph has it. On indices it does nothing.
    drawing = io.StringIO()
    mx.export_to_dot(drawing, output, **indices)
    stops = re.findall(r'(\d+) \[label ="StopGradient"', drawing.getvalue())
    return len(set(stops) - set(re.findall(r'"indices" -> (\d+)', drawing.getvalue())))
