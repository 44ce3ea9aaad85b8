"""Count the kernels of a graph and the bytes that they move, without running it.

MLX's dot export is the only view of a compiled graph. It has no shapes or dtypes, so those are
inferred from the named inputs and outputs. That covers graphs of matrices, and no more.
"""

import io
import math
import re
from collections import defaultdict
from typing import NamedTuple

import mlx.core as mx

VIEWS = {"Transpose", "Broadcast", "StopGradient", "CustomTransforms"}
MATMULS = {"Matmul", "AddMM"}


class Op(NamedTuple):
    name: str
    inputs: list[str]
    outputs: list[str]


def count(known: dict[str, mx.array], outputs: list[mx.array]) -> dict[str, int]:
    """Matmuls, other kernels, and the bytes that those others, or all, read and write.

    ``known`` names the graph's inputs, which must be evaluated. Other inputs count as scalars.
    """
    known = known | {f"out{i}": array for i, array in enumerate(outputs)}
    ops = _parse(known)
    shapes = _shapes(ops, known)
    itemsizes = _itemsizes(ops, known, shapes)
    work = [op for op in ops if op.name not in VIEWS]
    kernels = [op for op in work if op.name not in MATMULS]

    def moved(ops: list[Op]) -> int:
        names = [name for op in ops for name in {*op.inputs, *op.outputs} if shapes[name]]
        return sum(math.prod(shapes[name]) * itemsizes[name] for name in names)

    return {
        "matmuls": len(work) - len(kernels),
        "kernels": len(kernels),
        "moved": moved(kernels),
        "moved_in_all": moved(work),
    }


def _parse(known: dict[str, mx.array]) -> list[Op]:
    dot = io.StringIO()
    mx.export_to_dot(dot, **known)
    text = dot.getvalue()
    # Every operation is written as its label, its incoming edges, then its outgoing edges.
    blocks = re.split(r'\{ \d+ \[label ="(\w+)".*', text)[1:]
    return [
        Op(name, re.findall(r'"(\w+)" -> \d', edges), re.findall(r'\d -> "(\w+)"', edges))
        for name, edges in zip(blocks[::2], blocks[1::2], strict=True)
    ]


def _shapes(ops: list[Op], known: dict[str, mx.array]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = defaultdict(tuple, {k: v.shape for k, v in known.items()})
    for op in ops:
        inputs = [shapes[name] for name in op.inputs]
        if op.name == "CustomTransforms":
            results = inputs[-len(op.outputs) :]
        elif op.name == "Transpose":
            results = [inputs[0][::-1]]
        elif op.name in MATMULS:
            results = [(inputs[0][0], inputs[1][1])]
        else:
            results = [mx.broadcast_shapes(*inputs)] * len(op.outputs)
        for name, shape in zip(op.outputs, results, strict=True):
            assert name not in known or known[name].shape == shape, op
            shapes[name] = shape
    return shapes


def _itemsizes(
    ops: list[Op], known: dict[str, mx.array], shapes: dict[str, tuple[int, ...]]
) -> dict[str, int]:
    alike: list[list[str]] = []
    for op in ops:
        if op.name == "CustomTransforms":
            alike += map(list, zip(op.inputs[-len(op.outputs) :], op.outputs, strict=True))
        elif "AsType" not in op.name:
            alike.append([name for name in op.inputs + op.outputs if shapes[name]])
    sizes = {name: array.itemsize for name, array in known.items()}
    for group in alike * len(alike):
        if found := {sizes[name] for name in group if name in sizes}:
            [size] = found
            sizes.update(dict.fromkeys(group, size))
    return sizes
