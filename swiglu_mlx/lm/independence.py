"""Evidence that a model gives a token the same logits in a smaller, narrower batch."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend.autodiff import is_floating
from ..backend.calls import original_class
from ..backend.randomness import current_key, replaying
from ..backend.trees import arrays_in, snapshot, with_arrays
from ..proof.graph import trace

TRIAL_SHAPE = (2, 12)
TRIAL_KEPT = 5  # odd, so that it ends inside any block of tokens that attend to each other


def reason_to_run_whole(model: nn.Module) -> str | None:
    """Why the rows of a batch may not run apart, if they may not.

    The model runs two tiny batches, which share only the start of the last row. The first is one
    token throughout, so that it overfills any expert that has a capacity.
    """
    twin = snapshot(model)
    for module in twin.modules():
        if isinstance(module, nn.Dropout):  # an expert's masks follow the routing of all tokens
            module.eval()
    key = current_key()
    kept = -1, slice(TRIAL_KEPT)

    alike = mx.ones(TRIAL_SHAPE, mx.int32)
    with replaying(key):
        expected = twin(alike)[kept]
    state = arrays_in(twin)
    varied = mx.random.randint(0, expected.shape[-1], TRIAL_SHAPE, key=mx.random.key(0))
    varied[kept] = alike[kept]
    with replaying(key):
        found = twin(varied)[kept]

    pairs = zip(state, arrays_in(twin), strict=True)
    if not all(new is old or mx.allclose(new, old, rtol=0, atol=0) for old, new in pairs):
        return "it updates its own state at each call"
    rounding = max(2 * mx.finfo(expected.dtype).eps, 1e-5)
    scale = mx.where(mx.isfinite(expected), expected.abs(), 0).max()
    if not mx.allclose(found / scale, expected / scale, rtol=0, atol=rounding, equal_nan=True):
        return "later tokens or other rows change a token's logits"
    return None


def constants_at(model: nn.Module, width: int) -> set[Any] | None:
    """The real numbers in the model's graph for rows of ``width``, and which arrays it reads.

    A rotary embedding that stretches with the length shows here. Nothing is computed.
    None if the model cannot be traced.
    """
    twin = snapshot(model).eval()
    for module in twin.modules():
        module.__class__ = original_class(module)

    def run(ids: mx.array, *arrays: mx.array) -> list[mx.array]:
        return [with_arrays(twin, arrays)(ids)]

    try:
        # A GPU's ops differ with the length for other reasons: some lengths have a fused kernel.
        with replaying(current_key()), mx.stream(mx.cpu):
            graph = trace(run, [mx.ones((1, width), mx.int32), *arrays_in(twin)])
    except Exception:  # the model's own code ran, and MLX's export is experimental
        return None
    read = {node.name for op in graph.ops for node in op.inputs}
    found: set[Any] = {i for i, node in enumerate(graph.inputs) if node.name in read}
    for array in filter(is_floating, graph.constants.values()):
        found.update(map(repr, array.flatten().tolist()))
    for op in graph.ops:
        if op.name != "Arange":
            found.update((op.name, value) for value in op.arguments if isinstance(value, float))
    return found
