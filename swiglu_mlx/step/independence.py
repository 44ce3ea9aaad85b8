"""Evidence that a model gives a token the same logits in a smaller, narrower batch."""

from contextlib import nullcontext
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..layer import SwiGLU
from ..proof.graph import trace
from ..transforms.autodiff import is_floating
from ..transforms.calls import original_copy, take_over
from ..transforms.randomness import can_replay, current_key, replaying
from ..transforms.trees import arrays_in, snapshot, with_arrays

TRIAL_SHAPE = (2, 12)
# The start of the last row. An odd length ends inside any block of tokens that see each other.
SHARED = (-1, slice(5))


class Independence:
    """What is known about one model. Each test runs when first needed, and on a copy."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._constants_at = lru_cache(maxsize=128)(partial(constants_at, model))
        self._checked_widths: tuple[int, ...] = ()  # between them, the constants are the same

    @cached_property
    def reason_to_run_whole(self) -> str | None:
        """Why the rows of a batch may not run apart, if they may not.

        The model runs two tiny batches that share only a few tokens. The first is one token
        throughout, so that it overfills any expert that has a capacity.
        """
        twin = snapshot(self._model)
        for module in twin.modules():
            if isinstance(module, nn.Dropout):  # an expert's masks follow the routing of all tokens
                module.eval()

        uniform = mx.ones(TRIAL_SHAPE, mx.int32)
        expected = _shared_logits(twin, uniform)
        state = [(array, copy(array)) for array in arrays_in(twin)]
        varied = mx.random.randint(0, expected.shape[-1], TRIAL_SHAPE, key=mx.random.key(0))
        varied[SHARED] = uniform[SHARED]
        found = _shared_logits(twin, varied)

        for (array, before), after in zip(state, arrays_in(twin), strict=False):
            # Comparing every matrix would take long, and what is updated in place is rarely one.
            if (after is not array or after.ndim < 2) and not _agree(after, before, 0):
                return "it updates its own state at each call"
        rounding = max(2 * mx.finfo(expected.dtype).eps, 1e-5)
        scale = mx.where(mx.isfinite(expected), expected.abs(), 0).max()
        if not _agree(found / scale, expected / scale, rounding):
            return "later tokens or other rows change a token's logits"
        return None

    def reason_not_to_trim(self, narrow: int, wide: int) -> str | None:
        """Why rows of width ``wide`` may not be cut to ``narrow`` or more, if they may not."""
        if narrow == wide:
            return None
        # Tracing takes time, so only the extremes so far are compared.
        ends = min((narrow, *self._checked_widths)), max((wide, *self._checked_widths))
        at_narrowest, at_widest = map(self._constants_at, ends)
        if at_narrowest is None or at_widest is None:
            return "it cannot be traced, to see whether it depends on their length"
        if at_narrowest != at_widest:
            return "what it computes depends on their length"
        self._checked_widths = ends
        return None


def _shared_logits(model: nn.Module, ids: mx.array) -> mx.array:
    with replaying(current_key()) if can_replay() else nullcontext():
        return model(ids)[SHARED]


def _agree(a: mx.array, b: mx.array, tolerance: float) -> bool:
    return a.shape == b.shape and bool(mx.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True))


def constants_at(model: nn.Module, width: int) -> set[Any] | None:
    """The real numbers in the model's graph for rows of ``width``, and which arrays it reads.

    A rotary embedding that stretches with the length shows here. Nothing is computed.
    None if the model cannot be traced.
    """
    twin = original_copy(model).eval()
    for module in twin.modules():
        if isinstance(module, SwiGLU):
            take_over(module, _projections_alone)

    def run(ids: mx.array, *arrays: mx.array) -> list[mx.array]:
        return [with_arrays(twin, arrays)(ids)]

    try:
        # A GPU's ops differ with the length for another reason: some lengths have a fused kernel.
        with mx.stream(mx.cpu):
            graph = trace(run, [mx.ones((1, width), mx.int32), *arrays_in(twin)])
    except Exception:  # the model's own code ran, and MLX's export is experimental
        return None
    read = {node.name for op in graph.ops for node in op.inputs}
    found: set[Any] = {i for i, node in enumerate(graph.inputs) if node.name in read}
    for array in filter(is_floating, graph.constants.values()):
        values: Any = array.flatten().tolist()
        found.update(map(repr, values))  # as text, in which NaN equals NaN
    for op in graph.ops:
        if op.name != "Arange":
            found.update((op.name, value) for value in op.arguments if isinstance(value, float))
    return found


def _projections_alone(_: Any, layer: SwiGLU, x: mx.array) -> mx.array:
    """Stands in for the layer, whose gate takes another route to the same result on long rows."""
    return layer.down_proj(layer.gate_proj(x) * layer.up_proj(x))
