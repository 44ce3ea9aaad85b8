"""Gradients of a model under plain autodiff, to compare with and without some context."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache


def through_a_cache(model, start, rows):
    """The loss and gradients of ``rows``, which all go on from the single row ``start``."""

    def spread(leaf):
        return mx.repeat(leaf, len(rows), axis=0) if isinstance(leaf, mx.array) else leaf

    def loss():
        caches = make_prompt_cache(model)
        model(start, cache=caches)
        for cache in caches:
            cache.state = tree_map(spread, cache.state)
        return nn.losses.cross_entropy(model(rows, cache=caches), rows, reduction="mean")

    return nn.value_and_grad(model, loss)()
