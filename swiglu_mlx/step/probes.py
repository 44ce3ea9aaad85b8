"""Measure the memory of small steps, on a copy of the model in which only a few blocks run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import device
from ..lm.loss import run_up_to_head, token_losses, weighted_loss
from ..lm.trunk import blocks_of, run_model
from ..transforms.autodiff import Arrays
from ..transforms.calls import intercepting
from ..transforms.trees import arrays_in, snapshot, trainable_arrays, with_trainable_arrays
from .costs import costs_of, vocabulary_of
from .planning.memory import FIRST_WIDTHS, Curve, Curves, Footprint
from .planning.shapes import Shape
from .running.caches import new_caches, state_of
from .running.compiled import Compiled
from .running.generators import HostGenerators, random_ids
from .running.group import GroupPass, first_array_replaced, preparing_gradients
from .running.recurrence import fused_recurrence

SAMPLED_BLOCKS = 4  # models that mix kinds of block mostly repeat within this many


@contextmanager
def queueing_up_to(limit: float) -> Iterator[None]:
    """Inside, MLX finishes its queued work, and frees its cache, before it passes ``limit``."""
    before = mx.set_memory_limit(0)
    mx.set_memory_limit(int(max(0, min(before, limit))))
    try:
        yield
    finally:
        mx.set_memory_limit(before)


def settled_bytes() -> int:
    mx.synchronize()  # MLX frees a step's temporaries after its results are ready
    return mx.get_active_memory()


class Probes:
    """``make_room(bytes)`` is called before each one."""

    def __init__(
        self,
        model: nn.Module,
        generators: HostGenerators,
        with_gradient: bool,
        make_room: Any,
    ) -> None:
        self._model, self._generators = model, generators
        self._with_gradient, self._make_room = with_gradient, make_room
        self._returns_one_array: set[type] = set()

    def curves(self, blocks_with_gradient: int) -> Curves:
        sampled = min(SAMPLED_BLOCKS, max(1, blocks_with_gradient))
        widest = device.traits().widest_probe
        return Curves(
            plain=Curve(partial(self._measure, sampled, 0), sampled, widest),
            checkpointed=Curve(partial(self._measure, sampled, sampled), sampled, widest),
            head=Curve(partial(self._measure, 0, 0), 0, widest),
            tiled_head=Curve(partial(self._measure, 0, 1), 0, widest),
            state=self._state_bytes,
        )

    def _measure(self, sampled: int, checkpointed: int, width: int, expected: float) -> Footprint:
        """The top ``sampled`` blocks run. With none, the head does."""
        twin = snapshot(self._model)
        shape = Shape(1, 0, width, width, checkpointed=checkpointed)
        run = partial(self._gradients if self._with_gradient else self._loss_alone, twin, sampled)
        ids = random_ids(1, width, vocabulary_of(twin))
        if not sampled:  # the head may score more positions than a model allows in one row
            ids = ids.reshape(-1, FIRST_WIDTHS[0])
        are_large = costs_of(twin, checkpoint=False).has_large_gradients
        self._make_room(expected)
        with self._generators.untouched(), queueing_up_to(0):
            before = settled_bytes()
            mx.reset_peak_memory()
            step = Compiled(run, twin, self._generators, enabled=self._with_gradient)
            try:
                loss, grads = step(shape, ids)
            except Exception:  # the width may be past the model's context, so short rows stand in
                loss, grads = step(shape, ids.reshape(-1, FIRST_WIDTHS[0]))
            mx.eval(loss)  # while the gradients wait, so does all that they need
            held = max(0, settled_bytes() - before) if sampled else 0
            while grads and are_large:  # the budget counts them, so here each is dropped in turn
                mx.eval(grads.pop())
            mx.eval(grads)
            mx.synchronize()
        working = max(0, mx.get_peak_memory() - before - held)
        return Footprint(held / max(1, sampled), device.traits().peak_spread * working)

    def _gradients(self, twin: nn.Module, sampled: int, shape: Shape, ids: mx.array) -> Any:
        def loss(weights: Arrays, shift: mx.array) -> mx.array:
            return self._loss(with_trainable_arrays(twin, weights), sampled, shape, ids, shift)

        weights, blocks = trainable_arrays(twin), blocks_of(twin)
        unused = set(map(id, trainable_arrays(blocks[: len(blocks) - sampled])))
        with preparing_gradients():
            value, (grads, d_shift) = mx.value_and_grad(loss, (0, 1))(weights, mx.array(0.0))
        pairs = zip(weights, grads, strict=True)
        return value, [d_shift, *(grad for weight, grad in pairs if id(weight) not in unused)]

    def _loss_alone(self, twin: nn.Module, sampled: int, shape: Shape, ids: mx.array) -> Any:
        with GroupPass(twin, lambda: 0, tile_mlps=True).forward_only(shape):
            return self._loss(twin, sampled, shape, ids, mx.array(0.0)), []

    def _loss(
        self, twin: nn.Module, sampled: int, shape: Shape, ids: mx.array, shift: mx.array
    ) -> mx.array:
        """The gradient of ``shift`` makes the lowest block hold what any other would."""
        blocks = blocks_of(twin)
        skipped = max(0, len(blocks) - sampled)

        def skip(call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            x = arrays_in((args, kwargs))[0]
            x = x + shift.astype(x.dtype) if block is blocks[0] else x
            may_fill_a_cache = any(hasattr(arg, "state") for arg in (*args, *kwargs.values()))
            if type(block) in self._returns_one_array and not may_fill_a_cache:
                return x
            output = call(block, *args, **kwargs)
            if isinstance(output, mx.array):
                self._returns_one_array.add(type(block))
            return first_array_replaced(output, x)

        groups = GroupPass(twin, lambda: skipped, tile_mlps=True)
        with groups.saving_memory(shape), intercepting(blocks[:skipped], skip):
            if sampled:
                return run_up_to_head(twin, ids)[1].sum().astype(mx.float32)
            if self._with_gradient:
                return weighted_loss(twin, ids, ids, mx.full(ids.shape, 1 / ids.size))
            return token_losses(twin, ids, ids, mx.ones(ids.shape, mx.bool_)).sum()

    def _state_bytes(self, width: int) -> float:
        narrow, wide = FIRST_WIDTHS
        at_narrow, at_wide = self._first_state_bytes
        in_all_blocks = at_narrow + (at_wide - at_narrow) * (width - narrow) / (wide - narrow)
        return in_all_blocks / len(blocks_of(self._model))

    @cached_property
    def _first_state_bytes(self) -> list[int]:
        sizes = []
        for width in FIRST_WIDTHS:
            twin = snapshot(self._model)
            caches = new_caches(twin)
            with self._generators.untouched(), fused_recurrence():
                run_model(twin, mx.ones((1, width), mx.int32), caches)
            sizes.append(sum(array.nbytes for array in arrays_in(state_of(caches))))
        return sizes
