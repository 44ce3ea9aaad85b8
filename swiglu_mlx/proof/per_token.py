"""Prove from its graph that a module treats every token alike, and on its own.

The module is traced at several batch shapes. An op that is the same in all of them, and reads no
token, prepares a weight. Every other op must be one that works within a row, and must give one
row per token. Numbers are never compared, so this also works inside ``mx.compile``.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.randomness import replaying
from ..transforms.trees import snapshot
from .effects import SideEffect, call_purely, call_without_drawing
from .graph import Graph, Op, count_sources, names, trace

Batch = tuple[int, int]
Bind = Callable[[list[mx.array], mx.array, mx.array], tuple[nn.Module, tuple]]

_TAKES_THE_BATCH_SHAPE = {"Broadcast", "RandomBits", "Reshape", "Unflatten"}
_WITHIN_A_ROW = _TAKES_THE_BATCH_SHAPE | {
    *("Abs", "Add", "AsType", "Divide", "Erf", "Exp", "Log", "Log1p", "LogAddExp", "Maximum"),
    *("Minimum", "Multiply", "Negative", "Power", "Sigmoid", "Sqrt", "Square", "Subtract", "Tanh"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual", "Select"),
    *("AddMM", "Matmul", "QuantizedMatmul", "ByExpert"),
    *("ExpandDims", "Flatten", "Full", "Squeeze"),
    *("LayerNorm", "LogSumExp", "RMSNorm", "Reduce", "Softmax"),
}
_SHAPE_OF_A_SPLIT_KEY = (2, 2)


class NotPerToken(Exception):
    """Says why a module cannot be run a tile at a time."""


def prove_per_token(
    bind: Bind, weights: list[mx.array], hidden: mx.array, tile: int, routed: bool = False
) -> list[bool]:
    """Prove that a module may run twice, and on tiles of ``hidden``, (batch, length, width).

    ``bind(weights, ids, hidden)`` returns a new copy of the module that holds those weights, and
    the arguments to call it with. Returns which weights it reads, or raises ``NotPerToken``.
    It may not read the ``ids``, unless it is ``routed``: then they choose each token's expert.
    """
    size, length, _ = hidden.shape
    batches = [(size, length), (1, tile), (2, length + 1)]  # the last rules out coincidences
    try:
        _check_effects(bind, weights, hidden)
        graphs = [_trace_at(batch, bind, weights, hidden) for batch in batches]
        if routed:
            graphs = list(map(_without_routing, graphs))
        same_at_each_shape = all(_outline(other) == _outline(graphs[0]) for other in graphs[1:])
    except SideEffect as effect:
        raise NotPerToken(f"it may not be safe to repeat ({effect})") from None
    except NotPerToken:
        raise
    except Exception as error:  # the model's own code ran, and MLX's export is experimental
        raise NotPerToken(f"it could not be traced ({type(error).__name__}: {error})") from error
    if not same_at_each_shape:
        raise NotPerToken("it depends on the shape of the batch")
    _key, ids, rows, *weight_names = names(graphs[0].inputs)
    _check_rows(rows, graphs, batches)
    read = {node.name for op in graphs[0].ops for node in op.inputs}
    if ids in read:
        raise NotPerToken("it reads the token ids")
    return [name in read for name in weight_names]


def check_for_changes(
    bind: Bind, weights: list[mx.array], hidden: mx.array, name: str
) -> Callable[[], None]:
    """A function that raises if a proved module no longer runs the ops that it runs now."""
    rows = mx.zeros((2, 3, hidden.shape[-1]), hidden.dtype)
    blanks = [mx.random.key(0), mx.zeros((2, 3), mx.int32), rows]
    blanks += [mx.zeros(weight.shape, weight.dtype) for weight in weights]

    def run_copy(key: mx.array, ids: mx.array, rows: mx.array, *weights: mx.array) -> Any:
        twin, args = bind(list(weights), ids, rows)
        with replaying(key):
            return [twin(*args)]

    first = _outline(trace(run_copy, blanks))

    def check() -> None:
        if _outline(trace(run_copy, blanks)) != first:
            raise RuntimeError(
                f"{name} computes something else in the backward pass than in the forward pass, so "
                "its gradient would be wrong. A global or a config that it reads has changed in "
                "between. Keep that setting in an attribute of the module itself."
            )

    return check


def _check_effects(bind: Bind, weights: list[mx.array], hidden: mx.array) -> None:
    """Dropout is the one effect allowed: each token gets its own mask, which can be redrawn."""
    ids = mx.zeros(hidden.shape[:-1], mx.int32)
    twin, args = bind(list(map(mx.zeros_like, weights)), ids, mx.zeros_like(hidden))
    for module in twin.modules():
        if type(module) is nn.Dropout:
            module.eval()
    call_without_drawing(lambda: call_purely(twin, *args))


def _trace_at(batch: Batch, bind: Bind, weights: list[mx.array], hidden: mx.array) -> Graph:
    def run_copy(key: mx.array, ids: mx.array, rows: mx.array, *weights: mx.array) -> Any:
        given = (key, ids, rows, *weights)
        with replaying(key):
            copies = [bind(*snapshot((list(weights), ids, rows))) for _ in range(2)]
            output, again = (twin(*args) for twin, args in copies)
        # A graph shows literals and captured arrays alike, but a second run adds only literals.
        sources = count_sources(output, *given)
        literals = count_sources(output, again, *given) - sources
        captured = sources - len(given) - literals
        if captured > 0:  # a tile would give such an array no gradient
            raise NotPerToken("it reads an array that is not in the model's state")
        return [output]

    ids, rows = mx.zeros(batch, mx.int32), mx.zeros((*batch, hidden.shape[-1]), hidden.dtype)
    return trace(run_copy, [mx.random.key(0), ids, rows, *map(mx.zeros_like, weights)])


def _without_routing(graph: Graph) -> Graph:
    """``graph`` with "ByExpert" for each op that gives a token its own expert's weights."""
    ids = graph.inputs[1]
    experts = {ids.name}  # arrays that hold each token's expert
    positions = set()  # arrays of 0, 1, 2..., by which a gathering matmul takes its rows in order
    ops = []
    for op in graph.ops:
        read = names(op.inputs)
        if op.name in ("AsType", "Flatten") and read[0] in experts:
            experts.update(names(op.outputs))
        elif op.name == "Arange" and op.arguments == [0, math.prod(ids.shape), 1]:
            positions.update(names(op.outputs))
        elif op.name in ("GatherMM", "GatherQMM") and read[-2] in positions and read[-1] in experts:
            # The table's shape must not depend on the batch, or it could be made of tokens.
            ops.append(Op("ByExpert", op.inputs[:-2], op.outputs, [op.inputs[1].shape]))
        elif op.name == "Gather" and len(read) == 2 and read[1] in experts:
            ops.append(Op("ByExpert", op.inputs[:1], op.outputs, [op.inputs[0].shape]))
        elif (experts | positions).isdisjoint(read):
            ops.append(op)
        else:
            raise NotPerToken(f"its {op.name} op may mix tokens")
    return graph._replace(ops=ops)


def _outline(graph: Graph) -> Any:
    """All of a graph that must not depend on the batch."""
    wiring = [(op.name, names(op.inputs), names(op.outputs)) for op in graph.ops]
    arguments = [op.arguments for op in graph.ops if op.name not in _TAKES_THE_BATCH_SHAPE]
    constants = {name: array.tolist() for name, array in graph.constants.items()}
    return wiring, arguments, constants, names(graph.outputs)


def _check_rows(rows: str, graphs: list[Graph], batches: list[Batch]) -> None:
    """Follow the input named ``rows`` through the graphs, which differ only in their shapes."""
    per_token = {rows}
    for versions in zip(*(graph.ops for graph in graphs), strict=True):
        op, shapes = versions[0], {version.outputs[0].shape for version in versions}
        if per_token.isdisjoint(names(op.inputs)) and len(shapes) == 1:  # it prepares a weight
            if op.name == "RandomBits" and shapes != {_SHAPE_OF_A_SPLIT_KEY}:
                raise NotPerToken("its tokens share random numbers")
            continue
        row_shapes = set(map(_row_shape, versions, batches))
        if op.name not in _WITHIN_A_ROW or len(row_shapes) > 1 or () in row_shapes:
            raise NotPerToken(f"its {op.name} op may mix tokens")
        per_token.update(names(op.outputs))


def _row_shape(op: Op, batch: Batch) -> tuple[int, ...]:
    """The shape of one token's part of the result. Empty if the tokens do not lead."""
    shape = op.outputs[0].shape
    if shape[:2] == batch:
        return shape[2:]
    return shape[1:] if shape[:1] == (batch[0] * batch[1],) else ()
