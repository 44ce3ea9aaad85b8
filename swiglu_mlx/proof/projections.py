"""Tell which modules are projections. Their classes may be ones that we have never heard of."""

import math
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..backend.autodiff import is_floating
from ..core.linears import logical_shape


class Linear(NamedTuple):
    """A module that looks like a projection."""

    shape: tuple[int, ...]  # (outputs, inputs), or (experts, outputs, inputs)
    dtypes: tuple[mx.Dtype, ...]  # those that its input is promoted with


def linears_of(module: nn.Module) -> dict[str, Linear]:
    """The children of ``module`` that look like projections, by attribute name."""
    children = {name: child for name, child in module.items() if isinstance(child, nn.Module)}
    return {name: linear for name, child in children.items() if (linear := as_linear(child))}


def as_linear(module: nn.Module) -> Linear | None:
    """Any module around one matrix, with or without adapters.

    Adapters may be arrays of any kind, pairs of low-rank layers, or wrappers of the same matrix.
    """
    holders = [m for m in module.modules() if getattr(m.get("weight"), "ndim", 0) in (2, 3)]
    if not holders:
        return None
    base = max(holders, key=lambda holder: math.prod(_shape(holder)))
    if hasattr(base, "as_linear") or hasattr(base, "stride"):  # an embedding or a convolution
        return None
    *_, outputs, inputs = shape = _shape(base)
    factors = {_shape(holder) for holder in holders} - {shape}
    ranks = {min(factor) for factor in factors if min(factor) < min(outputs, inputs)}
    if factors != {factor for rank in ranks for factor in ((rank, inputs), (outputs, rank))}:
        return None
    if not _are_copies([holder for holder in holders if _shape(holder) == shape], module):
        return None
    arrays = [base.get(name) for name in ("weight", "scales", "bias")]
    return Linear(shape, tuple(a.dtype for a in arrays if a is not None and is_floating(a)))


def _are_copies(holders: list[nn.Module], module: nn.Module) -> bool:
    """Whether at most one is a child of ``module``. Square attention has four of one shape."""
    children = {id(child) for child in module.values()}
    return len(holders) == 1 or sum(id(holder) in children for holder in holders) == 1


def _shape(holder: Any) -> tuple[int, ...]:
    if hasattr(holder, "out_features"):  # BitLinear packs its outputs
        return holder.out_features, holder.weight.shape[-1]
    return logical_shape(holder) if hasattr(holder, "bits") else holder.weight.shape
