"""The time, memory and error of a step: a function that returns arrays without evaluating them."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mlx.core as mx

from ..step.probes import queueing_up_to, settled_bytes
from ..transforms.trees import arrays_in

# With fewer, a step may be too small for the lean backward pass, and would check nothing.
LEAST_TOKENS = 256


def peak_bytes(step: Callable[[], Any], drained: bool = False) -> int:
    """The most memory in use while evaluating ``step()``, above what was in use before.

    Evaluate the weights and inputs first, or they are counted. Resets MLX's peak counter.
    A GPU keeps the buffers of all its queued work. ``drained`` leaves those out, and is slower.
    """
    before = _settled_bytes()
    mx.reset_peak_memory()
    with queueing_up_to(0 if drained else math.inf):
        mx.eval(step())
        mx.synchronize()
    return max(0, mx.get_peak_memory() - before)


def held_bytes(step: Callable[[], tuple[Any, Any]]) -> int:
    """The memory that the forward pass of ``loss, grads = step()`` leaves for the backward pass."""
    before = _settled_bytes()
    with ExitStack() as undo:
        # A buffer from MLX's cache may be larger than its array.
        undo.callback(mx.set_cache_limit, mx.set_cache_limit(0))
        mx.clear_cache()
        loss, _grads = step()  # while they wait, so does all that they need
        mx.eval(loss)
    return _settled_bytes() - before


def cost(step: Callable[[], Any], runs: int = 1) -> dict[str, float]:
    """The shortest time and the highest peak of some runs. Each run serves both measures."""
    times = []

    def timed() -> None:
        start = time.perf_counter()
        mx.eval(step())
        times.append(time.perf_counter() - start)

    peaks = [peak_bytes(timed) for _ in range(runs)]
    return {"seconds": min(times), "peak_bytes": max(peaks)}


def relative_error(found: Any, expected: Any) -> float:
    """``|found - expected| / |expected|``, each a tree of arrays taken as one vector."""
    with mx.stream(mx.cpu):  # only the CPU has float64
        error = size = mx.array(0, mx.float64)
        for ours, theirs in zip(arrays_in(found), arrays_in(expected), strict=True):
            ours, theirs = ours.astype(mx.float64), theirs.astype(mx.float64)
            error = error + mx.square(ours - theirs).sum()
            size = size + mx.square(theirs).sum()
        return float(mx.where(error == 0, error, mx.sqrt(error / size)))


def _settled_bytes() -> int:
    gc.collect()
    return settled_bytes()
