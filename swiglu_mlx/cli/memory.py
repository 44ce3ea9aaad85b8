"""The commands' memory limit: what it is, what will fit in it, and how much a run has used."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import device
from ..step import Step, lm_value_and_grad
from ..step.budget import GIB
from ..step.probes import queueing_up_to
from ..transforms.trees import arrays_in

MAX_CACHE = GIB
HELP = (
    "The most memory for MLX to use, weights and cache included, in GiB. "
    "Default: what the system recommends."
)


def limit_in_bytes(gib: float | None) -> int:
    """Where the system recommends nothing, MLX's own limit serves. On a CPU it is 80% of RAM."""
    if gib is not None:
        return int(gib * GIB)
    mx.set_memory_limit(own := mx.set_memory_limit(0))
    return int(mx.device_info().get("max_recommended_working_set_size", own))


@contextmanager
def cache_within(limit: int) -> Iterator[int]:
    """Inside, MLX's buffer cache is small and within ``limit``. Gives the limit for arrays."""
    with queueing_up_to(limit), ExitStack() as undo:
        undo.callback(mx.set_cache_limit, usual := mx.set_cache_limit(0))
        most = min(usual, MAX_CACHE)
        # A GPU's cache gives way to arrays at MLX's memory limit. A CPU's needs room of its own.
        own_room = min(most, limit // 100) if device.is_cpu() else 0
        mx.set_cache_limit(own_room or most)
        yield limit - own_room


class Peak:
    """MLX records only the arrays' peak, and the step resets that when it measures."""

    def __init__(self, limit: int) -> None:
        self._limit, self._arrays, self._cache = limit, 0, 0

    def note(self) -> int:
        """The most so far that the arrays and the cache can have taken, inside ``cache_within``."""
        self._arrays = max(self._arrays, mx.get_peak_memory())
        self._cache = max(self._cache, mx.get_cache_memory())
        return max(self._arrays, min(self._limit, self._arrays + self._cache))


def step_for_forecasts(model: nn.Module, checkpoint: bool, limit: int) -> Step | None:
    """None if the weights alone do not fit, as a step would read them into memory."""
    if (room := limit - bytes_in(model)) <= 0:
        return None
    slack = room // 50  # as the step that trains will measure for itself
    return lm_value_and_grad(model, checkpoint=checkpoint, memory_limit=limit - slack)


def bytes_in(tree: Any) -> int:
    return sum(array.nbytes for array in arrays_in(tree))


def in_gib(count: float) -> str:
    return f"{count / GIB:.3g} GiB"
