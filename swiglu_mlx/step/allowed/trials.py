"""Run a model on small made-up batches, cut in the ways that the step would cut them.

Each trial returns the reason why its cut would change the results, or None.
"""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ... import device
from ...core.matmul import at_least_float32
from ...lm.loss import run_up_to_head
from ...lm.trunk import blocks_of
from ...proof.graph import count_sources
from ...transforms.autodiff import is_floating
from ...transforms.calls import intercepting
from ...transforms.private import generator_state
from ...transforms.switches import differentiating, recomputing
from ...transforms.trees import arrays_in, map_arrays, snapshot, trainable_arrays
from ..costs import untrained_blocks, vocabulary_of
from ..running.caches import for_rows, new_caches, state_of
from ..running.generators import HostGenerators, random_ids
from ..running.group import preparing_gradients
from ..running.recurrence import fused_recurrence

Change = Callable[[mx.array], mx.array]

DEPENDS_ON_LENGTH = "what it computes depends on their length"
MAX_SHORT_WIDTH = 256  # longer trials take care to save memory


class Refusals(NamedTuple):
    """Why a batch may not be cut in each way, or None if it may."""

    split: str | None = None  # which rules out trimming too
    trim: str | None = None  # which rules out padding, sharing and remembering too


def reason_from(trial: Callable[..., str | None], *args: Any) -> str | None:
    try:
        return trial(*args)
    except Exception as error:  # the model's own code ran
        return f"a trial raised {type(error).__name__}: {error}"


class Trials:
    def __init__(self, model: nn.Module, generators: HostGenerators) -> None:
        self.twin, self._generators = _twin_for_trials(model), generators
        self._draws_noise = False  # if it does, each shape draws other numbers
        self._draws_on_host = False
        self._vocabulary = vocabulary_of(model)

    def cutting(self, width: int) -> Refusals:
        """Two batches share only the start of their last row. Then that start runs alone.

        They are mostly one token, so that they overfill any expert that has a capacity.
        """
        kept = (width // 2 - 1) | 1 if width > 2 else 1  # odd, so it ends inside any chunk
        varied, uniform = random_ids(2, width, self._vocabulary), mx.ones((2, width), mx.int32)
        place = mx.arange(kept)
        varied[-1, :kept] = uniform[-1, :kept] = mx.where(place % 4 == 0, varied[-1, :kept], 1)
        among_others = cache(lambda: self._states(varied)[-1:])

        def mixes() -> str | None:
            expected = self._states(uniform)[-1:, :kept]
            state = [(array, copy(array)) for array in arrays_in(self.twin)]
            found = among_others()[:, :kept]
            if self._draws_on_host:
                return "it draws from the random numbers of Python or NumPy"
            for (array, before), after in zip(state, arrays_in(self.twin), strict=False):
                # Comparing every matrix would take long, and one is rarely updated in place.
                if (after is not array or after.ndim < 2) and not _equal(after, before):
                    return "it updates its own state at each call"
            if not _is_small(_errors(found, expected).max(), 2 * _rounding(found), 1e-5):
                return "later tokens or other rows change a token's logits"
            return None

        def differs_alone(length: int, reason: str) -> str | None:
            found, expected = self._states(varied[-1:, :length]), among_others()[:, :length]
            return None if self._draws_noise or _close(found, expected) else reason

        if reason := reason_from(mixes):
            return Refusals(split=reason)
        if reason := reason_from(differs_alone, kept, DEPENDS_ON_LENGTH):
            alone = reason_from(differs_alone, width, "the number of rows changes a token's logits")
            return Refusals(split=alone, trim=reason)
        return Refusals()

    def start_shared(self, width: int) -> str | None:
        ids = self._alike_ids(width)
        if not _close(self._in_pieces(ids, lambda _: at_least_float32), self._states(ids)):
            return "it computes something else with a prompt cache"
        return None

    def start_differentiated(self, width: int) -> str | None:
        """Each position's input is moved a little, and the last third's outputs must feel it."""
        ids = self._alike_ids(width)
        rounding = 0.0

        def felt(moves: mx.array, in_pieces: bool) -> mx.array:
            nonlocal rounding

            def moved(span: slice) -> Change:
                return lambda x: x + (moves[span, None] * _direction(x)).astype(x.dtype)

            whole = moved(slice(None))
            states = self._in_pieces(ids, moved) if in_pieces else self._states(ids, None, whole)
            rounding = _rounding(states)
            last_third = mx.where(mx.isfinite(states), states, 0)[:, 2 * width // 3 :]
            return (last_third * _direction(states)).sum()

        with preparing_gradients():
            found, expected = (mx.grad(felt)(mx.zeros(width), flag) for flag in (True, False))
        start = slice(2 * width // 3)
        error = _errors(found[start], expected[start])
        if not _is_small(error, 32 * rounding, 10 * device.traits().float32_error):
            return "its gradient does not pass through a prompt cache"
        return None

    def _in_pieces(self, ids: mx.array, change: Callable[[slice], Change]) -> mx.array:
        """The first two thirds run as one row, one after the other, and the last as all rows."""
        pieces, state = [], None
        for first, last in pairwise(part * ids.shape[1] // 3 for part in range(4)):
            rows = len(ids) if last == ids.shape[1] else 1
            caches = new_caches(self.twin, for_rows(state, rows))
            piece = self._states(ids[:rows, first:last], caches, change(slice(first, last)))
            pieces.append(mx.broadcast_to(piece, (len(ids), *piece.shape[1:])))
            state = state_of(caches)
        return mx.concatenate(pieces, axis=1)

    def _states(self, ids: mx.array, caches: Any = None, change: Change = at_least_float32) -> Any:
        """What the head is given, after a ``change`` to what the first block is given.

        By default the blocks then work in float32, where rounding is too small to hide a fault.
        """

        def changed(call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], mx.array) and is_floating(args[0]):
                args = (change(args[0]), *args[1:])
            return call(block, *args, **kwargs)

        tiles = recomputing() if ids.shape[1] > MAX_SHORT_WIDTH else nullcontext()
        with self._generators.untouched(), fused_recurrence():
            key, on_host = generator_state(), self._generators.state()
            with intercepting(blocks_of(self.twin)[:1], changed), tiles, differentiating():
                _, states, _ = run_up_to_head(self.twin, ids, caches)
            self._draws_noise |= not _equal(generator_state(), key)
            self._draws_on_host |= self._generators.state() != on_host
        return states

    def _alike_ids(self, width: int) -> mx.array:
        ids = random_ids(2 if width <= MAX_SHORT_WIDTH else 1, width, self._vocabulary)
        ids[:, : 2 * width // 3] = ids[0, : 2 * width // 3]
        return ids


def count_frozen_blocks(twin: nn.Module, width: int) -> int:
    """How many blocks run first, once each, with nothing trainable or random leading to them."""
    blocks, key = blocks_of(twin), generator_state()
    called, outputs = [], []

    def record(call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = call(block, *args, **kwargs)
        called.append(id(block))
        if generator_state() is key:
            outputs.append(copy(arrays_in(output)[0]))
        return output

    with intercepting(blocks, record):
        twin(mx.ones((2, width), mx.int32))
    count = min(untrained_blocks(twin), len(outputs))
    if not count or called != list(map(id, blocks)) or outputs[count - 1].shape[:2] != (2, width):
        return 0
    last, trained = outputs[count - 1], trainable_arrays(twin)
    is_apart = count_sources(last, *trained) == count_sources(last) + count_sources(*trained)
    return count if is_apart else 0


def _twin_for_trials(model: nn.Module) -> Any:
    """Without dropout, whose masks follow the shape. And with no trainable array still at zero,
    which would hide all that leads up to it."""

    def started(array: mx.array, trainable: bool) -> mx.array:
        if not trainable or array.any():
            return array
        return 0.02 * mx.random.normal(array.shape, key=mx.random.key(0)).astype(array.dtype)

    twin = map_arrays(started, snapshot(model))
    for module in twin.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    return twin


def _direction(like: mx.array) -> mx.array:
    return mx.random.normal(like.shape[-1:], key=mx.random.key(0))


def _errors(found: mx.array, expected: mx.array) -> mx.array:
    """The relative error of each token. A logit may be minus infinity on purpose."""
    found, expected = at_least_float32(found), at_least_float32(expected)
    error = mx.linalg.norm(mx.where(found == expected, 0, found - expected), axis=-1)
    size = mx.linalg.norm(mx.where(mx.isfinite(expected), expected, 0), axis=-1)
    return mx.where(error == 0, 0, error / size)


def _close(found: mx.array, expected: mx.array) -> bool:
    """On average, as rounding may send an odd token to another expert."""
    error = _errors(found, expected).mean()
    return _is_small(error, 4 * _rounding(found), device.traits().float32_error)


def _is_small(error: mx.array, *tolerances: float) -> bool:
    return bool(mx.allclose(error, mx.array(0.0), atol=max(tolerances)))


def _rounding(array: mx.array) -> float:
    return mx.finfo(array.dtype).eps


def _equal(a: mx.array, b: mx.array) -> bool:
    return a is b or (a.shape == b.shape and bool(mx.allclose(a, b, 0, 0, equal_nan=True)))
