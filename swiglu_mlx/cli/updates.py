"""Optimizer updates in which every token weighs the same, across batches and across ranks."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map


def sum_over_ranks(value: mx.array) -> Any:
    return mx.distributed.all_sum(value, stream=mx.cpu).item()


class Updater:
    """Gathers the gradients of several batches into one update.

    Attributes:
        weights: The trainable parameters after the last update, or None before the first. Unlike
            the model's own, they are sound even if Ctrl-C lands inside a trace.
    """

    def __init__(self, model: nn.Module, optimizer: Any):
        self.model, self.optimizer = model, optimizer
        self.weights: Any = None
        self._mean: Any = None  # of the gradients of this rank's tokens since the last update
        self._tokens = 0
        self._apply = mx.compile(self._updated, inputs=optimizer.state, outputs=optimizer.state)

    def add(self, grads: Any, tokens: int) -> None:
        """Take in the gradients of a batch's mean loss over this many tokens."""
        if self._tokens:
            share = mx.array(tokens / (self._tokens + tokens))  # float32, so the mean is too
            grads = tree_map(lambda old, new: (1 - share) * old + share * new, self._mean, grads)
        self._mean = grads
        self._tokens += tokens
        mx.eval(grads)

    def update(self) -> None:
        """Apply what was added. If no token counted, not even momentum or decay moves a weight."""
        if all_tokens := sum_over_ranks(mx.array(self._tokens)):
            # The ranks' gradients are then averaged, which divides by their number.
            scale = mx.array(mx.distributed.init().size() * self._tokens / all_tokens)
            self.weights = self._apply(self.model.trainable_parameters(), self._mean, scale)
            self.model.update(self.weights)
        self._mean, self._tokens = None, 0
        mx.eval(self.weights, self.optimizer.state)

    def _updated(self, weights: Any, grads: Any, scale: mx.array) -> Any:
        grads = tree_map(lambda grad, weight: (scale * grad).astype(weight.dtype), grads, weights)
        return self.optimizer.apply_gradients(nn.average_gradients(grads), weights)
