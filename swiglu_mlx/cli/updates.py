"""Optimizer updates in which every token weighs the same, and half precision loses no step."""

from itertools import count
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map, tree_map_with_path, tree_unflatten

# Arrays are updated about this many elements at a time, which bounds the float32 copies.
ELEMENTS_AT_ONCE = 2**23


class Updater:
    """Applies one of MLX's optimizers to a model, a few arrays at a time.

    The arithmetic is in float32. Half-precision weights and their moments are then rounded at
    random, as most steps are too small to reach the next value and would otherwise be lost.
    """

    def __init__(self, model: nn.Module, optimizer: Any):
        self.model, self.optimizer = model, optimizer
        self._moments: dict[str, dict[str, mx.array]] = {}
        for name, weight in self.weights().items():
            self._moments[name] = {}
            # A squared gradient is too small for float16.
            like = weight.astype(mx.bfloat16) if weight.dtype == mx.float16 else weight
            optimizer.init_single(like, self._moments[name])
        self._in_float32 = mx.compile(self._updated, inputs=optimizer.state)

    def weights(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self.model.trainable_parameters()))

    def state(self) -> dict[str, Any]:
        """The arrays that later updates depend on."""
        optimizer = {**self.optimizer.state, "moments": self._moments}
        return {"weights": self.weights(), "optimizer": optimizer}

    def restore(self, arrays: dict[str, mx.array]) -> None:
        """Go on from a ``state()``, flattened."""
        state = tree_map_with_path(lambda name, _: arrays[name], self.state())
        self.model.load_weights(list(state["weights"].items()), strict=False)
        self._moments = state["optimizer"].pop("moments")
        self.optimizer.state.update(state["optimizer"])

    def update(self, grads: dict[str, mx.array], share: float, seed: int) -> None:
        """Apply the gradients of this rank's ``share`` of the tokens. It empties ``grads``."""
        self.optimizer.apply_gradients({}, {})  # advances the step and the schedule
        keys = (mx.array([seed, number], mx.uint32) for number in count())  # alike on every rank
        weights, ranks = self.weights(), mx.distributed.init().size()
        for names in _parts(weights):
            part = [grads.pop(name) for name in names]
            if ranks > 1:
                part = nn.average_gradients([grad * (share * ranks) for grad in part])
            old = [weights.pop(name) for name in names], [self._moments[name] for name in names]
            new = tree_map(
                lambda exact, like: rounded(exact, like.dtype, next(keys)),
                self._in_float32(part, *old),
                old,
            )
            del part, old  # so that their memory may be reused
            self.model.update(tree_unflatten(list(zip(names, new[0], strict=True))))
            self._moments.update(zip(names, new[1], strict=True))
            mx.eval(new, self.optimizer.state)

    def _updated(self, *arrays: Any) -> Any:
        grads, weights, moments = tree_map(lambda array: array.astype(mx.float32), arrays)
        return [*map(self.optimizer.apply_single, grads, weights, moments)], moments


def _parts(weights: dict[str, mx.array]) -> list[list[str]]:
    """The last block comes first, so that lazy gradients are used as they are computed."""
    parts: list[list[str]] = []
    room = 0
    for name, weight in reversed(weights.items()):
        if weight.size > room:
            parts.append([])
            room = ELEMENTS_AT_ONCE
        parts[-1].append(name)
        room -= weight.size
    return parts


def rounded(exact: mx.array, dtype: mx.Dtype, key: mx.array) -> mx.array:
    """One of the two nearest values in ``dtype``, chosen so that the mean is ``exact``."""
    return exact if dtype == exact.dtype else _rounded(exact, mx.array(0, dtype), key)


@mx.compile
def _rounded(exact: mx.array, like: mx.array, key: mx.array) -> mx.array:
    # A draw for each row plus one for each column is as uniform as one for each element.
    row_key, column_key = mx.random.split(key)
    rows = mx.random.uniform(shape=(*exact.shape[:-1], 1)[: exact.ndim], key=row_key)
    both = rows + mx.random.uniform(shape=exact.shape[-1:], key=column_key)
    draw = 1 - (both - mx.floor(both))  # never 0
    limits, nearest = mx.finfo(like.dtype), exact.astype(like.dtype).astype(mx.float32)
    # This passes half the gap to the next value with the probability error / gap.
    push = (exact - nearest) / (2 * draw)
    most = limits.eps * mx.maximum(0.7 * exact.abs(), limits.smallest_normal)  # 0.7 to 1.4 gaps
    return (nearest + mx.clip(push, -most, most)).astype(like.dtype)
