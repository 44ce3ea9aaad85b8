"""Copy an output head, once it is proven safe to run a tile at a time.

A language model's head is all that follows its trunk: the model's own ``__call__``, on a copy whose
trunk hands back given hidden states. So tied embeddings, multipliers and soft caps need no code.
"""

from collections.abc import Callable
from copy import copy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import device
from ..core.linears import as_projection, kind_of
from ..proof.graph import are_the_same
from ..proof.per_token import NotPerToken, check_for_changes, prove_per_token
from ..transforms.calls import intercepting, original_copy, take_over
from ..transforms.trees import arrays_in, outline, snapshot, with_arrays
from .patch_calls import call_matrix
from .trunk import block_lists, blocks_of, find_trunk, trunk_path

# Given a copy of a module, token ids and hidden states, returns a module and its arguments.
Prepare = Callable[[Any, mx.array, mx.array], tuple[nn.Module, tuple]]


class Head(NamedTuple):
    """``logits(params, rows)`` maps hidden states, (tokens, width), to (tokens, vocabulary)."""

    logits: Callable[[Any, mx.array], mx.array]
    params: Any  # the module, holding only the arrays that the head reads
    check: Callable[[], None] = lambda: None  # raises if the head has changed since its proof


UNTILED = Head(lambda _, logits: logits, None)  # for rows that are logits already


def _prove_head(module: nn.Module, prepare: Prepare, hidden: mx.array, tile: int) -> Head:
    """The head that ``prepare`` makes of a copy of ``module``.

    Raises ``NotPerToken`` unless it is the same on tiles of ``hidden``, (batch, length, width).
    """
    skeleton = original_copy(module)
    arrays = arrays_in(skeleton)

    def bind(arrays: list[mx.array], ids: mx.array, hidden: mx.array) -> tuple[nn.Module, tuple]:
        return prepare(with_arrays(skeleton, arrays), ids, hidden)

    is_read = prove_per_token(bind, arrays, hidden, tile)

    def logits(params: Any, rows: mx.array) -> mx.array:
        given = iter(arrays_in(params))
        merged = [next(given) if read else old for old, read in zip(arrays, is_read, strict=True)]
        module, args = bind(merged, mx.zeros((1, len(rows)), mx.int32), rows[None])
        _make_linears_lean(module)
        return module(*args).squeeze(0)

    kept: Any = [array if read else None for array, read in zip(arrays, is_read, strict=True)]
    check = check_for_changes(bind, arrays, hidden, "The output head")
    return Head(logits, with_arrays(skeleton, kept), check)


def _make_linears_lean(twin: nn.Module) -> None:
    for module in twin.modules():
        if kind_of(module):
            method = "as_linear" if hasattr(module, "as_linear") else "__call__"
            take_over(module, _call_linear, method)


def _call_linear(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    match kind_of(module), args:
        case "dense" | "quantized", [mx.array() as x] if device.converting_pays(x, module.weight):
            # The backward pass follows at once, so it can share the float32 copy of the weight.
            projection: Any = as_projection(module, x.dtype)
            return projection.finish(projection.forward(x))
    return call_matrix(original, module, *args, **kwargs)


def as_head(function: Any, hidden: mx.array, tile: int) -> Head:
    """A module, or a method of one, as a head for ``hidden``, (..., width), or ``NotPerToken``."""
    module = function if isinstance(function, nn.Module) else _Method(function)
    if hidden.ndim != 3:
        hidden = hidden.reshape(1, -1, hidden.shape[-1])
    return _prove_head(module, lambda twin, _, rows: (twin, (rows,)), hidden, tile)


class _Method(nn.Module):
    """A module's method as a module, so that it can be copied."""

    def __init__(self, method: Any) -> None:
        super().__init__()
        self.owner: Any = getattr(method, "__self__", None)
        if not isinstance(self.owner, nn.Module):
            raise NotPerToken("it is not a module or a module's method, so its weights are unknown")
        kind = type(self.owner)
        names = [name for name in dir(kind) if getattr(kind, name) is method.__func__]
        if not names:
            raise NotPerToken("its module has replaced that method")
        self.name = names[0]  # not method.__name__, which patch may have changed

    def __call__(self, hidden: mx.array) -> mx.array:
        return getattr(self.owner, self.name)(hidden)


def without_blocks(model: nn.Module) -> nn.Module:
    """A copy of ``model`` with None for each block, which is quick to copy again for each tile."""
    trunk = find_trunk(model)
    if trunk is None:
        return model
    lists = {name: trunk[name] for name in block_lists(trunk, blocks_of(model))}
    try:  # they are taken out first, as copying them would take most of the time
        dict.update(trunk, {name: [None] * len(blocks) for name, blocks in lists.items()})
        return snapshot(model)
    finally:
        dict.update(trunk, lists)


def find_head(model: nn.Module, before: nn.Module, hidden: mx.array, tile: int) -> Head:
    """All that ``model`` does with its trunk's result, ``hidden``, or ``NotPerToken``.

    ``before`` is ``without_blocks(model)`` from before the call that gave ``hidden``.
    """
    skeleton = without_blocks(model)
    same_arrays = are_the_same(arrays_in(before), arrays_in(skeleton))
    unchanged = same_arrays and outline(before) == outline(skeleton)
    after_trunk = _AfterTrunk(skeleton, trunk_path(model))
    head = _prove_head(after_trunk, lambda twin, ids, rows: (twin, (ids, rows)), hidden, tile)
    if not arrays_in(head.params):
        raise NotPerToken("it is inside the module that runs the blocks")
    if not unchanged:
        raise NotPerToken("the trunk changes state that the head could read")
    return head


class _AfterTrunk(nn.Module):
    """A model whose trunk hands back given hidden states."""

    def __init__(self, model: nn.Module, path: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.path = model, path

    def __call__(self, ids: mx.array, hidden: mx.array) -> mx.array:
        trunk = reduce(getitem, self.path, self.model)
        with intercepting([trunk], lambda *_, **__: copy(hidden)):
            return self.model(ids)
