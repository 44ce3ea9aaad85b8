"""A training step that runs rows of like length together, and the head only where tokens count."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..core.recompute import add_wide
from ..lm.loss import Lengths, checked_bounds, weighted_loss
from ..transforms.trees import arrays_in, outline, trainable_arrays
from .checkpointing import checkpointing
from .compiled import Compiled
from .groups import GROUP_COST, Group, Row, group_of, group_rows
from .independence import Independence

# Float32 sums as large as the model take about the memory that this many positions do.
POSITIONS_PER_MODEL = 1024

Loss = tuple[mx.array, mx.array]  # the mean cross-entropy, and how many tokens it covers
Inputs = tuple[mx.array, ...]  # the arguments of weighted_loss, after the model


def lm_value_and_grad(
    model: nn.Module, *, max_tokens: int = 2048, checkpoint: bool = False
) -> "Step":
    """Return ``step(batch, lengths) -> ((loss, n_tokens), grads)``.

    It gives what ``nn.value_and_grad(model, lm_loss)`` does, for less work and memory. It compiles
    inside, so do not wrap it in ``mx.compile``. It sees every later change to the model.

    Args:
        model: Maps token ids, (batch, length), to logits, (batch, length, vocabulary).
        max_tokens: The most positions to run at once. A longer row goes alone.
        checkpoint: Run each of ``model.layers`` again in the backward pass, with the same dropout.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected model to be an nn.Module, received {type(model).__name__}.")
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"Expected max_tokens to be a positive integer, received {max_tokens!r}.")
    if not isinstance(checkpoint, bool):
        raise TypeError(f"Expected checkpoint to be True or False, received {checkpoint!r}.")
    if checkpoint and not getattr(model, "layers", None):
        raise ValueError(
            f"checkpoint=True needs the blocks in model.layers, which {type(model).__name__} lacks."
        )
    return Step(model, max_tokens, checkpoint)


class Step:
    """What ``lm_value_and_grad`` returns.

    Attributes:
        positions_given: How many positions all its batches have had, padding included.
        positions_run: How many it has run through the blocks.
        positions_scored: How many it has asked the head for.
    """

    def __init__(self, model: nn.Module, max_tokens: int, checkpoint: bool) -> None:
        self._model = model
        self._new_runner = partial(_Runner, model, max_tokens, checkpoint)
        self._runners: dict[bool, _Runner] = {}  # by mode, so that validating drops no trace
        self.positions_given = self.positions_run = self.positions_scored = 0

    def __call__(
        self, batch: mx.array, lengths: Lengths = None, *, weights: mx.array | None = None
    ) -> tuple[Loss, Any]:
        runner = self._runner()
        groups, count = self._cut(runner, batch, lengths, weights)
        if not groups:
            zeros = tree_map(mx.zeros_like, self._model.trainable_parameters())
            return (mx.array(0.0), count), zeros
        loss, grads = self._sum(runner.value_and_grad, groups)
        if len(groups) > 1:
            params = self._model.trainable_parameters()
            grads = tree_map(lambda total, param: total.astype(param.dtype), grads, params)
        return (loss, count), grads

    def accumulate(self, batches: list[tuple[mx.array, mx.array]]) -> tuple[Loss, Any]:
        """The step for several ``(batch, weights)`` as one batch. Their widths may differ."""
        width = max(batch.shape[1] for batch, _ in batches)
        batch, weights = (
            mx.concatenate([mx.pad(a, [(0, 0), (0, width - a.shape[1])]) for a in arrays])
            for arrays in zip(*batches, strict=True)
        )
        return self(batch, weights=weights)

    def loss(
        self, batch: mx.array, lengths: Lengths = None, *, weights: mx.array | None = None
    ) -> Loss:
        """The loss alone, from the same groups, in the model's current mode."""
        groups, count = self._cut(self._runner(), batch, lengths, weights)
        if not groups:
            return mx.array(0.0), count
        return self._sum(partial(weighted_loss, self._model), groups), count

    def _runner(self) -> "_Runner":
        mode, now = self._model.training, outline(self._model)
        if mode not in self._runners or self._runners[mode].outline != now:
            self._runners[mode] = self._new_runner(now)
        return self._runners[mode]

    def _cut(
        self, runner: "_Runner", batch: mx.array, lengths: Lengths, weights: mx.array | None
    ) -> tuple[list[Inputs], mx.array]:
        """The inputs of each group, and how many tokens count in all."""
        bounds = checked_bounds(batch, lengths, weights).reshape(-1, 2)
        position = mx.arange(1, batch.shape[1])
        within = (bounds[:, :1] <= position) & (position <= bounds[:, 1:])
        given = mx.ones(batch.shape) if weights is None else weights.astype(mx.float32)
        weights = mx.where(within, given[:, 1:], 0)
        counted = weights != 0
        _refuse_tracing(batch, counted, self._model.state)
        groups = runner.groups(_rows(counted), counted.shape[1])
        self.positions_given += counted.size
        self.positions_run += sum(len(group.rows) * group.width for group in groups)
        self.positions_scored += sum(group.scored for group in groups)
        # Each token's weight is its share of the whole batch, so the groups' results just add up.
        count = counted.sum()
        weights = weights / count
        return [_inputs(group, batch, weights) for group in groups], count

    def _sum(self, fn: Callable[..., Any], groups: list[Inputs]) -> Any:
        sums = None
        for inputs in groups:
            sums = fn(*inputs) if sums is None else tree_map(add_wide, sums, fn(*inputs))
            # Left lazy, the groups would all be in memory at once.
            mx.async_eval(sums, self._model.state, mx.random.state)
        return sums


class _Runner:
    """What is compiled for a model, and known about it, for as long as its outline is the same."""

    def __init__(self, model: nn.Module, max_tokens: int, checkpoint: bool, outline: Any) -> None:
        self.outline = outline
        self.value_and_grad = Compiled(partial(_value_and_grad, model, checkpoint), model)
        self._model = model
        self._max_tokens = max_tokens
        self._group_cost = GROUP_COST + _cost_of_sums(model)
        self._independence = Independence(model)

    def groups(self, rows: list[Row], width: int) -> list[Group]:
        """The cheapest groups that give the results of the whole batch."""
        limits = width, self._max_tokens, self._group_cost
        groups = group_rows(rows, *limits)
        if not groups or groups[0].shape == (len(rows), width):
            return groups
        if reason := self._independence.reason_to_run_whole:
            self._warn(f"runs each batch whole: {reason}")
            return [group_of(rows, list(range(len(rows))), width)]
        if reason := self._independence.reason_not_to_trim(groups[-1].width, width):
            self._warn(f"does not trim rows: {reason}")
            return group_rows([row._replace(width=width) for row in rows], *limits)
        return groups

    def _warn(self, what: str) -> None:
        name = f"{type(self._model).__module__}.{type(self._model).__name__}"
        warnings.warn(f"For {name}, lm_value_and_grad {what}.", RuntimeWarning, stacklevel=5)


def _value_and_grad(model: nn.Module, checkpoint: bool, *inputs: Any) -> tuple[mx.array, Any]:
    with checkpointing(model.layers) if checkpoint else nullcontext():
        return nn.value_and_grad(model, weighted_loss)(model, *inputs)


def _refuse_tracing(*arrays: Any) -> None:
    try:
        mx.async_eval(arrays)
    except ValueError as error:
        raise ValueError(
            "The step from lm_value_and_grad cannot run inside mx.compile or another transform, as "
            "it reads the lengths to choose its shapes. It compiles inside, so call it directly, "
            "or compile nn.value_and_grad(model, lm_loss) instead."
        ) from error


def _rows(counted: mx.array) -> list[Row]:
    last = (counted * mx.arange(1, counted.shape[1] + 1)).max(axis=1)
    pairs: Any = mx.stack([last, counted.sum(axis=1)], axis=1).tolist()
    return [Row(*pair) for pair in pairs]


def _inputs(group: Group, batch: mx.array, weights: mx.array) -> Inputs:
    rows = mx.array(group.rows)
    tokens, weights = batch[rows, : group.width + 1], weights[rows, : group.width]
    ids, targets = tokens[:, :-1], tokens[:, 1:]
    if group.scored == ids.size:
        return ids, targets, weights
    counted_first = mx.argsort(-weights.flatten().abs()).astype(mx.int32)
    positions = counted_first[: group.scored]
    return ids, targets.flatten()[positions], weights.flatten()[positions], positions


def _cost_of_sums(model: nn.Module) -> int:
    """What it costs, in positions, to keep float32 sums for the half-precision gradients."""
    summed = sum(4 * p.size for p in trainable_arrays(model) if p.itemsize < 4)
    return POSITIONS_PER_MODEL * summed // sum(array.nbytes for array in arrays_in(model))
