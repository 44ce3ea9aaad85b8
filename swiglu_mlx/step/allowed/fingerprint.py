"""What a model's graph holds for rows of one width. Nothing is computed."""

from collections import Counter
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ...layer import SwiGLU
from ...proof.graph import trace
from ...transforms.autodiff import is_floating
from ...transforms.calls import intercepting, original_copy
from ...transforms.trees import arrays_in, with_arrays
from ..running.recurrence import recurrence_left_out
from .hidden_mixing import has_capacity, relates_ids

ROWS = 5  # enough that mlx-lm's experts sort their tokens at every width


class Fingerprint(NamedTuple):
    numbers: set[Any]  # its real constants, and which of the model's arrays it reads
    integers: set[int]
    ops: Counter[str]
    relates_ids: bool
    has_capacity: bool

    def holds_at(self, wider: "Fingerprint") -> bool:
        """A rotary embedding that stretches with the length fails this, as does a capacity.

        A wider graph may have more integers: a window, say, that narrow rows never reach.
        """
        return self.numbers == wider.numbers and self.integers <= wider.integers


def fingerprint(model: nn.Module, width: int) -> Fingerprint | None:
    """None if the model cannot be traced."""
    skeleton = original_copy(model)

    def run(ids: mx.array, *arrays: mx.array) -> list[mx.array]:
        twin = with_arrays(skeleton, arrays)
        layers = [module for module in twin.modules() if isinstance(module, SwiGLU)]
        with intercepting(layers, _projections_alone), recurrence_left_out():
            return [twin(ids)]

    try:
        # A GPU's ops differ with the length for another reason: some lengths have a fused kernel.
        with mx.stream(mx.cpu):
            graph = trace(run, [mx.ones((ROWS, width), mx.int32), *arrays_in(skeleton)])
    except Exception:  # the model's own code ran, and MLX's export is experimental
        return None
    read = {node.name for op in graph.ops for node in op.inputs}
    numbers: set[Any] = {i for i, node in enumerate(graph.inputs) if node.name in read}
    integers: set[int] = set()
    for array in graph.constants.values():
        with mx.stream(mx.cpu):
            values: Any = array.flatten().tolist()
        if is_floating(array):
            numbers.update(map(repr, values))  # as text, in which NaN equals NaN
        else:
            integers.update(values)
    for op in graph.ops:
        if op.name != "Arange":
            numbers.update((op.name, value) for value in op.arguments if isinstance(value, float))
    ops = Counter(op.name for op in graph.ops)
    return Fingerprint(numbers, integers, ops, relates_ids(graph), has_capacity(graph))


def _projections_alone(_: Any, layer: SwiGLU, x: mx.array) -> mx.array:
    """Stands in for the layer, whose gate takes another route to the same result on long rows."""
    return layer.down_proj(layer.gate_proj(x) * layer.up_proj(x))
