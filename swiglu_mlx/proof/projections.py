"""Projections of any class: which modules look like one, and which are safe to run twice."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..core.linears import Repeatable, logical_shape
from ..transforms.autodiff import is_floating
from ..transforms.calls import as_original, original_copy, take_over
from ..transforms.trees import arrays_in, with_arrays
from .per_token import NotPerToken, check_for_changes, prove_per_token
from .sharing import shared

_SMALL_TILE = 3  # with the whole input, this brackets every tile that recompute may choose


class LinearShape(NamedTuple):
    """What is known of a module that looks like a projection."""

    shape: tuple[int, ...]  # (outputs, inputs), or (experts, outputs, inputs)
    dtypes: tuple[mx.Dtype, ...]  # those that its input is promoted with


def linears_of(module: nn.Module) -> dict[str, LinearShape]:
    """The children of ``module`` that look like projections, by attribute name."""
    children = {name: child for name, child in module.items() if isinstance(child, nn.Module)}
    return {name: linear for name, child in children.items() if (linear := shape_if_linear(child))}


def shape_if_linear(module: nn.Module) -> LinearShape | None:
    """Any module around one matrix, with or without adapters.

    Adapters may be arrays of any kind, pairs of low-rank layers, or wrappers of the same matrix.
    """
    holders = list(filter(_holds_a_matrix, module.modules()))
    if not holders:
        return None
    base = max(holders, key=lambda holder: math.prod(_shape(holder)))
    if hasattr(base, "as_linear") or hasattr(base, "stride"):  # an embedding or a convolution
        return None
    shape = _shape(base)
    if not _are_low_rank_pairs({_shape(holder) for holder in holders} - {shape}, *shape[-2:]):
        return None
    if not _has_one_base([holder for holder in holders if _shape(holder) == shape], module):
        return None
    arrays = [base.get(name) for name in ("weight", "scales", "bias")]
    return LinearShape(shape, tuple(a.dtype for a in arrays if a is not None and is_floating(a)))


def looks_adapted(module: nn.Module) -> bool:
    """Whether ``module`` is around one matrix, with a pair of low-rank factors that fit it."""
    linear = shape_if_linear(module)
    if linear is None or len(linear.shape) != 2 or not callable(module):
        return False
    nearby = [module, *(child for child in module.values() if isinstance(child, nn.Module))]
    if not any(_holds_a_matrix(part) for part in nearby):
        return False  # it only contains an adapter, as a router may
    outputs, inputs = linear.shape
    shapes = {tuple(sorted(array.shape)) for array in arrays_in(module) if is_floating(array)}
    ranks = {shape[0] for shape in shapes if len(shape) == 2} - {outputs, inputs}
    return any({(rank, inputs), (rank, outputs)} <= shapes for rank in ranks)


def repeatable(projection: nn.Module, x: mx.array) -> Repeatable:
    """Prove that ``projection`` may run twice, and in tiles, on the tokens of ``x``.

    Only the dtype and the leading axes of ``x`` count. Raises ``NotPerToken``.
    """
    routed, check = shared(_prove_repeatable, projection, x)
    original = as_original(projection)
    if x.ndim == 3 and not routed:
        take_over(original, _call_with_a_batch_axis)
    return Repeatable(original, check)


def _prove_repeatable(projection: nn.Module, x: mx.array) -> tuple[bool, Callable[[], None]]:
    """Returns whether it has experts, and a function that raises once the proof is out of date."""
    linear = shape_if_linear(projection)
    if linear is None:
        raise NotPerToken("it is not around one weight matrix")
    routed, width = len(linear.shape) == 3, linear.shape[-1]
    if not (routed or x.ndim in (2, 3)):
        raise NotPerToken("its input is neither (tokens, width) nor (batch, length, width)")
    skeleton = original_copy(projection)

    def bind(weights: list[mx.array], ids: mx.array, rows: mx.array) -> tuple[nn.Module, tuple]:
        twin = with_arrays(skeleton, weights)
        if routed:
            take_over(twin, _call_sorted)
            return twin, (rows.reshape(-1, 1, width), ids.flatten())
        return twin, (rows if x.ndim == 3 else rows.flatten(0, 1),)

    batch = x.shape[:2] if x.ndim == 3 else (1, math.prod(x.shape[:-1]))
    hidden = mx.zeros((*batch, width), x.dtype)
    weights = arrays_in(skeleton)
    prove_per_token(bind, weights, hidden, _SMALL_TILE, routed)
    return routed, check_for_changes(bind, weights, hidden, type(projection).__name__)


def _call_sorted(call: Any, projection: nn.Module, x: mx.array, experts: mx.array) -> mx.array:
    return call(projection, x, experts, sorted_indices=True)


def _call_with_a_batch_axis(call: Any, projection: nn.Module, x: mx.array) -> mx.array:
    """A tile has no batch axis, but the proof was of calls that have one."""
    return call(projection, x) if x.ndim == 3 else call(projection, x[None]).squeeze(0)


def _are_low_rank_pairs(shapes: set[tuple[int, ...]], outputs: int, inputs: int) -> bool:
    ranks = {min(shape) for shape in shapes if min(shape) < min(outputs, inputs)}
    return shapes == {shape for rank in ranks for shape in ((rank, inputs), (outputs, rank))}


def _has_one_base(holders: list[nn.Module], module: nn.Module) -> bool:
    """Whether one matrix is ``module``'s own, and any others belong to its adapters.

    Attention, for one, has several children of one shape.
    """
    children = set(map(id, module.values())).intersection(map(id, holders))
    return len(holders) == 1 or len(children) == 1


def _holds_a_matrix(module: nn.Module) -> bool:
    return getattr(module.get("weight"), "ndim", 0) in (2, 3)


def _shape(holder: Any) -> tuple[int, ...]:
    if hasattr(holder, "out_features"):  # BitLinear packs its outputs
        return holder.out_features, holder.weight.shape[-1]
    return logical_shape(holder) if hasattr(holder, "bits") else holder.weight.shape
