"""Prove from its graph that a function treats every token alike, and on its own.

The function is traced at several batch shapes. An op that is the same in all of them, and reads
no token, prepares a weight. Every other op must be one that works within a row, and must give one
row per token. Numbers are never compared, so this also works inside ``mx.compile``.
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..backend.randomness import replaying
from ..backend.trees import snapshot
from .effects import SideEffect, call_purely

Batch = tuple[int, int]

# The arguments of these hold the batch shape.
_SHAPED = {"Broadcast", "RandomBits", "Reshape", "Unflatten"}
_WITHIN_A_ROW = _SHAPED | {
    *("Abs", "Add", "AsType", "Divide", "Erf", "Exp", "Log", "Log1p", "LogAddExp", "Maximum"),
    *("Minimum", "Multiply", "Negative", "Power", "Sigmoid", "Sqrt", "Square", "Subtract", "Tanh"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual", "Select"),
    *("AddMM", "Matmul", "QuantizedMatmul", "Flatten"),
    *("LayerNorm", "LogSumExp", "RMSNorm", "Reduce", "Softmax"),
}
_SPLIT_KEY = (2, 2)


class NotPerToken(Exception):
    """Says why a function cannot be run a tile at a time."""


class _Op(NamedTuple):
    name: str
    inputs: list[str]
    outputs: list[str]
    arguments: Any
    shape: tuple[int, ...]


class _Graph(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    constants: list[tuple[str, Any]]
    ops: list[_Op]


def prove_per_token(
    bind: Callable[[list[mx.array], mx.array, mx.array], tuple[nn.Module, tuple]],
    weights: list[mx.array],
    hidden: mx.array,
    tile: int,
) -> list[bool]:
    """Prove that a module may run twice, and on tiles of ``hidden``, (batch, length, width).

    ``bind(weights, ids, hidden)`` returns a new copy of the module that holds those weights, and
    the arguments to call it with. Returns which weights it reads, or raises ``NotPerToken``.
    """

    def run(weights: list[mx.array], ids: mx.array, hidden: mx.array) -> mx.array:
        module, args = bind(weights, ids, hidden)
        return module(*args)

    ids = mx.zeros(hidden.shape[:-1], mx.int32)
    twin, args = bind(list(map(mx.zeros_like, weights)), ids, mx.zeros_like(hidden))
    for module in twin.modules():
        if type(module) is nn.Dropout:  # the one effect allowed: each token gets its own mask
            module.eval()
    try:
        call_purely(partial(twin, *args))
        return _weights_read(run, weights, hidden, tile)
    except SideEffect as effect:
        raise NotPerToken(f"it may not be safe to repeat ({effect})") from None
    except NotPerToken:
        raise
    except Exception as error:  # the model's own code ran, and MLX's export is experimental
        raise NotPerToken(f"it could not be traced ({type(error).__name__}: {error})") from error


def _weights_read(
    fn: Callable[[list[mx.array], mx.array, mx.array], mx.array],
    weights: list[mx.array],
    hidden: mx.array,
    tile: int,
) -> list[bool]:
    """Which of ``weights`` are read by ``fn(weights, ids, hidden)``. Nothing is evaluated.

    Raises:
        NotPerToken: If ``fn`` of ``hidden``, (batch, length, width), may differ from ``fn`` of its
            tiles, (1, ``tile``, width), or reads the token ``ids``, or changes a weight.
    """
    size, length, _ = hidden.shape
    batches = [(size, length), (1, tile), (2, length + 1)]  # the last rules out coincidences
    graph, *others = graphs = [_trace(fn, weights, hidden, batch) for batch in batches]
    _key, ids, rows, *names = graph.inputs
    if graph.outputs[1:] != names:
        raise NotPerToken("it changes the model's arrays")
    if any(_outline(other) != _outline(graph) for other in others):
        raise NotPerToken("it depends on the shape of the batch")
    _check_rows({rows}, graphs, batches)
    read = {name for op in graph.ops for name in op.inputs}
    if ids in read:
        raise NotPerToken("it reads the token ids")
    return [name in read for name in names]


def _check_rows(rows: set[str], graphs: list[_Graph], batches: list[Batch]) -> None:
    for versions in zip(*(graph.ops for graph in graphs), strict=True):
        op = versions[0]
        if rows.isdisjoint(op.inputs) and all(other.shape == op.shape for other in versions):
            if op.name == "RandomBits" and op.shape != _SPLIT_KEY:
                raise NotPerToken("its tokens share random numbers")
            continue
        row_shapes = set(map(_row_shape, versions, batches))
        if op.name not in _WITHIN_A_ROW or len(row_shapes) > 1 or () in row_shapes:
            raise NotPerToken(f"its {op.name} op may mix tokens")
        rows.update(op.outputs)


def _row_shape(op: _Op, batch: Batch) -> tuple[int, ...]:
    """The shape of one token's part of the result. Empty if the tokens do not lead."""
    if op.shape[:2] == batch:
        return op.shape[2:]
    return op.shape[1:] if op.shape[:1] == (batch[0] * batch[1],) else ()


def _outline(graph: _Graph) -> Any:
    """All of a graph that must not depend on the batch."""
    ops = [(*op[:3], None if op.name in _SHAPED else op.arguments) for op in graph.ops]
    return graph.outputs, graph.constants, ops


def _trace(
    fn: Callable[..., mx.array], weights: list[mx.array], hidden: mx.array, batch: Batch
) -> _Graph:
    def traced(key: mx.array, ids: mx.array, rows: mx.array, *weights: mx.array) -> list[mx.array]:
        given = snapshot((key, ids, rows, *weights))
        with replaying(key):
            again = fn(snapshot(list(weights)), ids, rows)
            output = fn(list(weights), ids, rows)
        # Export shows literals and captured arrays alike, but two runs share only the latter.
        literals = _sources(output, again, *given) - _sources(output, *given)
        if _sources(output, *given) > len(given) + literals:  # a tile would give it no gradient
            raise NotPerToken("it reads an array that is not in the model's state")
        return [output, *weights]

    events: list[dict[str, Any]] = []
    mx.export_function(
        events.append,
        traced,
        mx.random.key(0),
        mx.zeros(batch, mx.int32),
        mx.zeros((*batch, hidden.shape[-1]), hidden.dtype),
        *map(mx.zeros_like, weights),
    )
    header = {event["type"]: event.get(event["type"], []) for event in events}
    ops = [
        _Op(
            e["name"], _names(e["inputs"]), _names(e["outputs"]), e["arguments"], e["outputs"][0][1]
        )
        for e in events
        if e["type"] == "primitive"
    ]
    constants = [(name, array.tolist()) for name, array in header["constants"]]
    return _Graph(_names(header["inputs"]), _names(header["outputs"]), constants, ops)


def _names(arrays: Sequence[tuple[Any, ...]]) -> list[str]:
    return [array[0] for array in arrays]


def _sources(*arrays: mx.array) -> int:
    """How many arrays the graph of ``arrays`` starts from."""
    mx.export_to_dot(drawing := io.StringIO(), *arrays)
    return drawing.getvalue().count("rank=source")
