"""Optimizer updates in which every token weighs the same, and half precision loses no step."""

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
        self._compiled = mx.compile(self._updated, inputs=optimizer.state)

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
        weights, ranks = self.weights(), mx.distributed.init().size()
        for number, names in enumerate(_parts(weights)):
            part = [grads.pop(name) for name in names]
            if ranks > 1:
                part = nn.average_gradients([grad * (share * ranks) for grad in part])
            key = mx.array([seed, number], mx.uint32)  # the same on every rank
            part, moments = self._compiled(
                part, [*map(weights.pop, names)], [*map(self._moments.pop, names)], key
            )
            self.model.update(tree_unflatten(list(zip(names, part, strict=True))))
            self._moments.update(zip(names, moments, strict=True))
            mx.eval(part, moments, self.optimizer.state)

    def _updated(self, grads: Any, weights: Any, moments: Any, key: mx.array) -> Any:
        def narrowed(new: mx.array, old: mx.array) -> mx.array:
            return rounded(new, old.dtype, next(keys))

        wide = tree_map(lambda array: array.astype(mx.float32), (grads, weights, moments))
        results = [*map(self.optimizer.apply_single, *wide)], wide[2]  # it changes the moments
        keys = iter(mx.random.split(key, len(tree_flatten(results))))
        return tree_map(narrowed, results, (weights, moments))


def _parts(weights: dict[str, mx.array]) -> list[list[str]]:
    parts: list[list[str]] = []
    room = 0
    for name in sorted(weights):
        if weights[name].size > room:
            parts.append([])
            room = ELEMENTS_AT_ONCE
        parts[-1].append(name)
        room -= weights[name].size
    return parts


def rounded(exact: mx.array, dtype: mx.Dtype, key: mx.array) -> mx.array:
    """One of the two nearest values in ``dtype``, chosen so that the mean is ``exact``."""
    if dtype == exact.dtype:
        return exact
    limits, nearest = mx.finfo(dtype), exact.astype(dtype)
    error = exact - nearest
    # Between 0.7 and 1.4 times the distance to the next value, so that rounding lands on it.
    stride = limits.eps * mx.maximum(0.7 * nearest.abs().astype(mx.float32), limits.smallest_normal)
    other = (nearest + mx.sign(error) * stride).astype(dtype)
    # A draw for each row plus one for each column is as uniform as one for each element.
    row_key, column_key = mx.random.split(key)
    rows = mx.random.uniform(shape=(*exact.shape[:-1], 1)[: exact.ndim], key=row_key)
    draw = rows + mx.random.uniform(shape=exact.shape[-1:], key=column_key)
    return mx.where(error.abs() > (draw - mx.floor(draw)) * (other - nearest).abs(), other, nearest)
