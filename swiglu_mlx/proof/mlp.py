"""Prove that one call of a module is a gated MLP, from the ops that it runs.

Names prove nothing, and random inputs miss clamps. So the call is traced, with stand-ins for the
projections, and three things must hold:

1. The gate and up projections get the input as it is.
2. What the down projection gets is, op for op, a known activation of their outputs.
3. The result is the down projection's output as it is.

Experts may also sort the tokens first, and put them back afterwards.
"""

from collections.abc import Hashable
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..core.linears import kind_of
from ..gate import ACTIVATIONS
from ..transforms.autodiff import is_floating
from ..transforms.trees import arrays_in
from .effects import SideEffect, asks_for_identity
from .expressions import Value, columns, parts, results_of
from .probe import PARAMETER, Call, Probe, output_of, probe
from .projections import LinearShape, linears_of


class Recipe(NamedTuple):
    """What a module was proved to compute."""

    names: tuple[str, ...]  # gate, up and down; or a fused projection and down
    activation: str
    up_first: bool  # whether the gate is the second half of a fused projection
    routed: bool  # whether it takes the indices of experts


class Unproved(Exception):
    """Why a module may compute something other than a gated MLP of ours."""


class NotGated(Unproved):
    """The module does not even resemble one."""


def prove(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe:
    """Prove ``module(*args, **kwargs)`` as things stand, or raise ``Unproved``.

    The first array among the arguments is the input. For experts, the second is the indices.
    """
    linears, given = linears_of(module), arrays_in((args, kwargs))
    if len(linears) < 2:
        raise NotGated("it has fewer than two projections")
    if not (is_floating(given[0]) and given[0].ndim):
        raise Unproved("its input is not a floating-point array of tokens")
    dtype = mx.result_type(given[0], *(d for linear in linears.values() for d in linear.dtypes))
    if asks_for_identity(module):
        raise Unproved("it asks for an exact type, or an id")
    recipe = _prove_in(dtype, module, linears, args, kwargs)
    if not all(kind_of(module[name]) for name in recipe.names):
        # An unknown projection may return any dtype, for which a harmless cast may not be.
        other = mx.bfloat16 if dtype == mx.float32 else mx.float32
        if _prove_in(other, module, linears, args, kwargs) != recipe:
            raise Unproved("its gate depends on the dtype")
    return recipe


def _prove_in(
    dtype: mx.Dtype, module: nn.Module, linears: dict[str, LinearShape], args: Any, kwargs: Any
) -> Recipe:
    try:
        seen = probe(module, linears, dtype, args, kwargs)
    except SideEffect as effect:
        raise Unproved(f"it is not safe to run twice: {effect}") from None
    except Exception as error:  # the module's own code, or MLX's experimental export
        raise Unproved(f"it cannot be traced: {error}") from None
    _check_calls(seen, linears)
    *_, outputs, _ = shape = linears[seen.calls[-1].name].shape
    routed = len(shape) == 3
    _check_input_and_output(seen, outputs, arrays_in((args, kwargs)), routed)
    return _match_gate(seen, linears, routed)


def _check_calls(seen: Probe, linears: dict[str, LinearShape]) -> None:
    """Check that two or three projections are called, once each, in the pattern of a gate."""
    if not any(_reads_two_branches(call, seen.calls, linears) for call in seen.calls):
        values = [seen.result, *(call.arguments[0] for call in seen.calls)]
        if any({PARAMETER, "Matmul"} <= parts(value.expression) for value in values):
            raise Unproved("it multiplies by weights itself, rather than call its projections")
        raise NotGated("no projection takes the product of two branches")
    names = [call.name for call in seen.calls]
    if len(names) > 3 or len(set(names)) < len(names):
        raise Unproved(f"it calls {len(names)} projections: {', '.join(names)}")


def _reads_two_branches(last: Call, calls: list[Call], linears: dict[str, LinearShape]) -> bool:
    """Whether ``last`` reads two projections that share their input, or one twice as wide."""
    read = parts(last.arguments[0].expression)
    sources = [call for call in calls if output_of(call.name) in read]
    widths = [linears[call.name].shape[-2] for call in sources]
    share_an_input = any(a.arguments == b.arguments for a, b in combinations(sources, 2))
    return share_an_input or 2 * linears[last.name].shape[-1] in widths


def _check_input_and_output(seen: Probe, width: int, given: list[mx.array], routed: bool) -> None:
    """Check that the branches get the input as it is, and that down's output is the result."""
    *branches, down = seen.calls
    x, out = given[0], output_of(down.name)
    # A wiring is the arguments that the branches should get, and then the module's result.
    if not routed:
        wirings = [[Value("x", x.shape, x.dtype), Value(out, (*x.shape[:-1], width), seen.dtype)]]
    elif len(given) > 1 and given[1].ndim and given[1].shape[:-1] == x.shape[:-1]:
        wirings = _expert_wirings(*((a.shape, a.dtype) for a in given[:2]), out, width, seen.dtype)
    else:
        raise Unproved("it is not given one row of expert indices for each token")
    if any(call.keywords != (("sorted_indices",) if routed else ()) for call in seen.calls):
        raise Unproved("it calls a projection with unusual keywords")
    results = []  # what each accepted wiring that has these inputs would return
    for *arguments, result in wirings:
        branches_fit = all(list(call.arguments) == arguments for call in branches)
        if branches_fit and list(down.arguments[1:]) == arguments[1:]:
            results.append(result)
    if not results:
        extra = _described(*(value for call in branches for value in call.arguments))
        raise Unproved(f"it does more before {branches[0].name} ({extra})")
    if seen.result._replace(dtype=seen.dtype) not in results:
        raise Unproved(f"it does more after {down.name} ({_described(seen.result)})")
    if seen.result.dtype != seen.dtype:
        raise Unproved(f"it does more after {down.name} (a cast to {seen.result.dtype})")


@lru_cache(maxsize=256)
def _expert_wirings(x: Any, indices: Any, out: str, width: int, dtype: mx.Dtype) -> Any:
    """The rows and experts that projections get, and the result: in order, and sorted by expert."""

    def in_order(x: mx.array, indices: mx.array, y: mx.array) -> list[mx.array]:
        y = mx.broadcast_to(y, (*indices.shape, 1, width))
        return [mx.expand_dims(x, (-3, -2)), indices, y.squeeze(-2)]

    def by_expert(x: mx.array, indices: mx.array, y: mx.array) -> list[mx.array]:
        order = mx.argsort(indices.flatten())
        rows = mx.expand_dims(x, (-3, -2)).flatten(0, -3)[order // indices.shape[-1]]
        y = mx.broadcast_to(y, (indices.size, 1, width))[mx.argsort(order)]
        return [rows, indices.flatten()[order], y.reshape(*indices.shape, width)]

    inputs = [("x", mx.zeros(*x)), ("indices", mx.zeros(*indices)), (out, mx.array(0, dtype))]
    return [results_of(route, inputs, dtype) for route in (in_order, by_expert)]


def _match_gate(seen: Probe, linears: dict[str, LinearShape], routed: bool) -> Recipe:
    """Find which branch is the gate, and which activation gives the down projection's input."""
    *branches, down = (call.name for call in seen.calls)
    hidden, width = seen.calls[-1].arguments[0], linears[down].shape[-1]
    if {linears[name].shape[-2] * len(branches) for name in branches} != {2 * width}:
        raise Unproved("the widths of its projections do not fit together")
    x, *indices = seen.calls[0].arguments
    rows = mx.broadcast_shapes(x.shape[:-1], *((*i.shape, 1) for i in indices))
    fused = len(branches) == 1
    pair: list[Hashable] = [output_of(name) for name in branches]
    if fused:
        pair = [columns(pair[0], start, start + width) for start in (0, width)]
    if (hidden.shape, hidden.dtype) == ((*rows, width), seen.dtype):
        key = hidden.expression, hidden.stops
        if activation := _known_gates(pair[0], pair[1], seen.dtype).get(key):
            return Recipe((*branches, down), activation, False, routed)
        if activation := _known_gates(pair[1], pair[0], seen.dtype).get(key):
            if fused and routed:
                raise Unproved("its experts have the gate as the second half of a projection")
            return Recipe((*branches[::-1], down), activation, fused, routed)
    raise Unproved(f"its gate is not one of the known ones ({_described(hidden)})")


@lru_cache(maxsize=256)
def _known_gates(gate: Hashable, up: Hashable, dtype: mx.Dtype) -> dict[Hashable, str]:
    """The name of an activation for each way of spelling it, as (expression, stops)."""
    known: dict[Hashable, str] = {}
    for inside in (dtype, mx.result_type(dtype, mx.float32)):  # constants round differently
        inputs = [(name, mx.zeros((2,), inside)) for name in (gate, up)]
        for activation in ACTIVATIONS.values():
            for spelling in activation.spellings:
                [value] = results_of(lambda *pair, fn=spelling: [fn(*pair)], inputs, dtype)
                known[value.expression, value.stops] = activation.name
    return known


def _described(*values: Value) -> str:
    """The ops that give ``values``, for a message."""
    found = set().union(*(parts(value.expression) for value in values))
    if any(value.stops for value in values):
        found.add("StopGradient")
    ops = sorted(part for part in found if isinstance(part, str) and part[0].isupper())
    return ", ".join(ops) or f"it gives {values[0].dtype} of shape {values[0].shape}"
