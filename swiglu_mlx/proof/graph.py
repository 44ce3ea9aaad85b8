"""Read the ops that a function runs, without evaluating them.

MLX describes a graph in two ways: as export events and as a dot drawing. It promises the form of
neither, and a misreading could look like a proof, so the readers are tried on a known graph first.
"""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..transforms.trials import trial


class Node(NamedTuple):
    """An array in a graph."""

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype


class Op(NamedTuple):
    name: str
    inputs: list[Node]
    outputs: list[Node]
    arguments: list[Any]


class Graph(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]
    constants: dict[str, mx.array]  # by the name of their node
    ops: list[Op]  # each after those that it reads


def trace(fn: Callable[..., list[mx.array]], inputs: Sequence[mx.array]) -> Graph:
    """The graph of ``fn(*inputs)``. Raises if ``fn`` reads the value of an input."""
    if _is_compiling_shapeless():
        raise RuntimeError("it is being compiled shapeless")
    if not can_read_graphs():
        raise RuntimeError("this release of MLX describes its graphs in an unknown way")
    return _read_events(fn, inputs)


def stops_before(array: mx.array) -> set[str]:
    """An id for each ``stop_gradient`` that leads to ``array``. A ``Graph`` leaves them out."""
    return set(re.findall(r'(\d+) \[label ="StopGradient"', _drawing(array)))


def count_sources(*arrays: mx.array) -> int:
    """How many arrays the graph of ``arrays`` starts from."""
    return _drawing(*arrays).count("rank=source")


def are_the_same(first: list[mx.array], second: list[mx.array]) -> bool:
    """Whether these are the same arrays. Python's ``is`` misses an update in place."""
    return _drawing(*first, *second) == _drawing(*first, *first)


def names(nodes: Sequence[Node]) -> list[str]:
    return [node.name for node in nodes]


@trial("MLX's graphs cannot be read, so models run their original code")
def can_read_graphs() -> bool:
    counts = []

    def double_two_columns(x: mx.array) -> list[mx.array]:
        y = mx.stop_gradient(x[:, 1:3]) * 2
        counts.extend([len(stops_before(x)), len(stops_before(y)), count_sources(x, y)])
        return [y]

    graph = _read_events(double_two_columns, [mx.zeros((5, 4))])
    ops = {op.name: op for op in graph.ops}
    sliced, spread, product = ops["Slice"], ops["Broadcast"], ops["Multiply"]
    return (
        counts == [0, 1, 2]
        and len(graph.ops) == 3
        and sliced.inputs == graph.inputs
        and sliced.arguments == [(0, 1), (5, 3), (1, 1)]
        and graph.constants[spread.inputs[0].name].item() == 2
        and product.inputs == sliced.outputs + spread.outputs
        and product.outputs == graph.outputs
        and (graph.outputs[0].shape, graph.outputs[0].dtype) == ((5, 2), mx.float32)
    )


def _is_compiling_shapeless() -> bool:
    """MLX then adds ops of its own to each broadcast, which would also fail the trial for good."""
    try:
        return bool(stops_before(mx.array([1, 2]) * 2))
    except Exception:  # the trial will report it
        return False


def _read_events(fn: Callable[..., list[mx.array]], inputs: Sequence[mx.array]) -> Graph:
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, fn, *inputs)
    header = {event["type"]: event for event in events}
    ops = [
        Op(event["name"], _nodes(event["inputs"]), _nodes(event["outputs"]), event["arguments"])
        for event in events
        if event["type"] == "primitive"
    ]
    return Graph(
        inputs=_nodes(header["inputs"]["inputs"]),
        outputs=_nodes(header["outputs"]["outputs"]),
        constants=dict(header["constants"]["constants"]),
        ops=ops,
    )


def _nodes(described: list[tuple[Any, ...]]) -> list[Node]:
    return [Node(*fields) for fields in described]


def _drawing(*arrays: mx.array) -> str:
    text = io.StringIO()
    mx.export_to_dot(text, *arrays)
    return text.getvalue()
