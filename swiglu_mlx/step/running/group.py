"""One group's pass through the model: with a gradient, or for its losses alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from itertools import compress
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...core.matmul import at_least_float32
from ...lm.loss import token_losses, weighted_loss
from ...lm.trunk import blocks_of, run_model
from ...transforms.autodiff import Arrays
from ...transforms.blanks import Blanks, awaiting_gradients
from ...transforms.calls import intercepting
from ...transforms.switches import differentiating, recomputing, short_of_memory
from ...transforms.trees import arrays_in, with_arrays
from ..planning.shapes import Shape
from .attention import differentiable_attention
from .caches import State, for_rows, new_caches, state_of
from .checkpointing import checkpointing
from .recurrence import fused_recurrence

Tokens = tuple[Any, ...]  # ids, targets, weights and positions, as ``weighted_loss`` takes them
Frozen = tuple[mx.array, State]  # the frozen blocks' output, and what only their caches hold


class GroupPass:
    """How to run groups of a model.

    Args:
        frozen_blocks: Returns how many of its blocks, from the first, have no backward pass.
        tile_mlps: Whether checkpointing also makes the MLPs work in tiles.
    """

    def __init__(self, model: nn.Module, frozen_blocks: Callable[[], int], tile_mlps: bool) -> None:
        self.model, self._frozen_blocks, self._tile_mlps = model, frozen_blocks, tile_mlps

    def value_and_grad(
        self,
        shape: Shape,
        tokens: Tokens,
        past: State | None,
        past_needs_gradient: list[bool],
        frozen: Frozen | None,
    ) -> tuple[mx.array, Any, Arrays, State | None, Blanks]:
        """The loss, the gradients of the weights and of ``past``, and a start's state and blanks.

        ``past`` is the state of the start that this group follows. ``past_needs_gradient`` has a
        flag for each of its arrays. A start's gradients are valid once its blanks are filled.
        """
        past_arrays = arrays_in(past)
        state: State | None = None
        blanks: Blanks = []

        def loss(weights: Any, trained_past: Arrays) -> mx.array:
            nonlocal state, blanks
            self.model.update(weights)
            # The gradient is summed over the rows in float32, so the cast comes after the repeat.
            given = iter(for_rows(trained_past, shape.rows) or ())
            repeated = arrays_in(for_rows(past, shape.rows))
            arrays = [
                next(given).astype(array.dtype) if trains else array
                for array, trains in zip(repeated, past_needs_gradient, strict=True)
            ]
            value, state = self._run(
                weighted_loss, shape, tokens, with_arrays(past, arrays), frozen
            )
            zero, blanks = awaiting_gradients(arrays_in(state))
            return value + zero if shape.is_start else value

        trained_past = list(map(at_least_float32, compress(past_arrays, past_needs_gradient)))
        with preparing_gradients():
            differentiate = mx.value_and_grad(loss, argnums=(0, 1))
            value, (grads, d_past) = differentiate(self.model.trainable_parameters(), trained_past)
        return value, grads, d_past, state, blanks

    def losses(
        self, shape: Shape, tokens: Tokens, past: State | None, frozen: Frozen | None
    ) -> tuple[mx.array, State | None]:
        """The cross-entropy at each scored position, and a start's state."""
        with self.forward_only(shape):
            return self._run(token_losses, shape, tokens, for_rows(past, shape.rows), frozen)

    def run_frozen_blocks(self, shape: Shape, ids: mx.array, past: State | None) -> Frozen:
        blocks = blocks_of(self.model)[: self._frozen_blocks()]
        caches = self._caches(shape, for_rows(past, len(ids)))
        arguments: set[int] = set()

        def stop_at_last(call: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
            arguments.update(map(id, [*args, *kwargs.values()]))
            output = call(block, *args, **kwargs)
            if block is blocks[-1]:
                raise _Stop(arrays_in(output)[0])
            return output

        try:
            with self.forward_only(shape), self._tiling(shape), intercepting(blocks, stop_at_last):
                run_model(self.model, ids, caches)
        except _Stop as stop:
            [hidden] = stop.args
        if caches is None or not shape.is_start:
            return hidden, []
        held = zip(caches, state_of(caches), strict=True)
        return hidden, [state if id(cache) in arguments else None for cache, state in held]

    def _run(
        self,
        score: Callable[..., mx.array],
        shape: Shape,
        tokens: Tokens,
        past: State | None,
        frozen: Frozen | None,
    ) -> tuple[mx.array, State | None]:
        caches = self._caches(shape, past)

        def give_remembered(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """MLX is lazy, so the blocks that led up to the replaced array never run."""
            return first_array_replaced(call(*args, **kwargs), copy(frozen[0]))  # type: ignore[index]

        last_frozen = [blocks_of(self.model)[self._frozen_blocks() - 1]] if frozen else []
        with self.saving_memory(shape), intercepting(last_frozen, give_remembered):
            if shape.scored:
                result = score(self.model, *tokens, caches)
            else:
                run_model(self.model, tokens[0], caches)
                result = mx.array(0.0)
        if caches is None or not shape.is_start:
            return result, None
        state = state_of(caches)
        for index, remembered in enumerate(frozen[1] if frozen else ()):
            state[index] = remembered or state[index]
        return result, state

    def _caches(self, shape: Shape, past: State | None) -> list[Any] | None:
        return new_caches(self.model, past) if shape.offset or shape.is_start else None

    @contextmanager
    def saving_memory(self, shape: Shape) -> Iterator[None]:
        """Inside, the blocks are checkpointed as ``shape`` says."""
        first = self._frozen_blocks() if shape.checkpointed else 0
        with (
            checkpointing(blocks_of(self.model)[first:][: shape.checkpointed]),
            self._tiling(shape),
            short_of_memory() if self._tile_mlps and shape.checkpointed else nullcontext(),
        ):
            yield

    @contextmanager
    def forward_only(self, shape: Shape) -> Iterator[None]:
        """Only the lean route has tiles. In training, it is quicker to build if told of it."""
        lean = differentiating() if self.model.training or shape.checkpointed else nullcontext()
        with lean, fused_recurrence():
            yield

    def _tiling(self, shape: Shape) -> Any:
        """Tiles cost no work in a block that is checkpointed or frozen."""

        def in_tiles(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with recomputing():
                return call(*args, **kwargs)

        tiled = (
            self._tile_mlps and shape.checkpointed and self._frozen_blocks() + shape.checkpointed
        )
        return intercepting(blocks_of(self.model)[:tiled], in_tiles)


class _Stop(Exception):
    """Carries a block's output out of the model, whose later blocks need not run."""


@contextmanager
def preparing_gradients() -> Iterator[None]:
    """Inside, every part of a model takes the route that has the leanest backward pass."""
    with differentiating(), fused_recurrence(), differentiable_attention():
        yield


def first_array_replaced(output: Any, hidden: mx.array) -> Any:
    """Whatever else a block returns, such as keys that it shares, stays its own."""
    return with_arrays(output, [hidden, *arrays_in(output)[1:]])
