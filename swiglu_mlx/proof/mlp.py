"""Prove that a module is a gated MLP, from the ops that it runs.

Names prove nothing, and random inputs miss clamps. So the module's call is traced, and the
expression between its projections must be the very one that an activation of ours computes.
"""

import inspect
import math
import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from itertools import combinations, permutations
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..backend.autodiff import is_floating
from ..backend.trees import arrays_in, snapshot
from ..core.linears import kind_of
from .effects import SideEffect
from .expressions import Value, columns, parts, results_of
from .probe import Call, Probe, output_of, probe
from .projections import Linear, linears_of


def _gpt_oss(gate: mx.array, up: mx.array) -> mx.array:
    gate = mx.minimum(gate, 7.0)
    return gate * mx.sigmoid(1.702 * gate) * (mx.clip(up, -7.0, 7.0) + 1)


def _textbook_gelu_tanh(gate: mx.array, up: mx.array) -> mx.array:
    return 0.5 * gate * (1 + mx.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up


# How models spell each of our activations.
_GATES: list[tuple[str, Callable[[mx.array, mx.array], mx.array]]] = [
    ("silu", lambda gate, up: nn.silu(gate) * up),
    ("gelu", lambda gate, up: nn.gelu(gate) * up),
    ("gelu_tanh", lambda gate, up: nn.gelu_approx(gate) * up),
    ("gelu_tanh", _textbook_gelu_tanh),
    ("relu", lambda gate, up: nn.relu(gate) * up),
    ("sigmoid", lambda gate, up: mx.sigmoid(gate) * up),
    ("gpt_oss", _gpt_oss),
]


class Recipe(NamedTuple):
    """What a module was proved to compute."""

    names: tuple[str, ...]  # gate, up and down; or a fused projection and down
    activation: str
    routed: bool  # whether it takes the indices of experts


class Unproved(Exception):
    """Why a module may compute something other than a gated MLP of ours."""


class NotGated(Unproved):
    """The module does not even resemble one."""


def recognize(module: nn.Module) -> Recipe | None:
    """Prove ``module`` for a typical training call. Return None if it is no gated MLP at all.

    Raises:
        Unproved: It resembles one, but computes something else or cannot be traced.
    """
    linears = linears_of(module)
    first = _first_projection(list(linears.values()))
    if first is None or not callable(module):
        return None
    twin = snapshot(module)
    for part in twin.modules():
        part._training = True  # train() would make a QQLinear dequantize its weight
    x = mx.zeros((2, 64, first.shape[-1]), mx.result_type(*first.dtypes or [mx.float32]))
    indices = [mx.zeros((2, 64, 2), mx.uint32)] if len(first.shape) == 3 else []
    try:
        return prove(twin, (x, *indices), {})
    except Unproved as error:
        if isinstance(error, NotGated) or _mixes_tokens(module):
            return None
        raise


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
    recipe = _prove_in(dtype, module, linears, args, kwargs)
    if not all(kind_of(module[name]) for name in recipe.names):
        # An unknown projection may return any dtype, and then a cast that did nothing here would.
        other = mx.bfloat16 if dtype == mx.float32 else mx.float32
        if _prove_in(other, module, linears, args, kwargs) != recipe:
            raise Unproved("its gate depends on the dtype")
    return recipe


def _prove_in(
    dtype: mx.Dtype, module: nn.Module, linears: dict[str, Linear], args: Any, kwargs: Any
) -> Recipe:
    try:
        seen = probe(module, linears, dtype, args, kwargs)
    except SideEffect as effect:
        raise Unproved(f"it is not safe to run twice: {effect}") from None
    except Exception as error:  # the module's own code, or MLX's experimental export
        raise Unproved(f"it cannot be traced: {error}") from None
    if not _looks_gated(seen.calls, linears):
        raise NotGated("no projection takes the product of two branches")
    names = [call.name for call in seen.calls]
    if len(names) > 3 or len(set(names)) < len(names):
        raise Unproved(f"it calls {len(names)} projections: {', '.join(names)}")
    routed = len(linears[names[-1]].shape) == 3
    _check_wiring(seen, linears[names[-1]].shape[-2], arrays_in((args, kwargs)), routed)
    return Recipe(*_match_gate(seen, linears), routed)


def _check_wiring(seen: Probe, width: int, given: list[mx.array], routed: bool) -> None:
    """Check that the branches get the input as it is, and that down's output is the result."""
    *branches, down = seen.calls
    x, out = given[0], output_of(down.name)
    if not routed:
        routes = [[Value("x", x.shape, x.dtype), Value(out, (*x.shape[:-1], width), seen.dtype)]]
    elif len(given) > 1 and given[1].ndim and given[1].shape[:-1] == x.shape[:-1]:
        routes = _routes(*((a.shape, a.dtype) for a in given[:2]), out, width, seen.dtype)
    else:
        raise Unproved("it is not given one row of expert indices for each token")
    if any(call.keywords != (("sorted_indices",) if routed else ()) for call in seen.calls):
        raise Unproved("it calls a projection with unusual keywords")
    results = [
        result
        for *arguments, result in routes
        if all(list(call.arguments) == arguments for call in branches)
        and list(down.arguments[1:]) == arguments[1:]
    ]
    if not results:
        extra = _listed(*(value for call in branches for value in call.arguments))
        raise Unproved(f"it does more before {branches[0].name} ({extra})")
    if seen.result not in results:
        raise Unproved(f"it does more after {down.name} ({_listed(seen.result)})")


def _match_gate(seen: Probe, linears: dict[str, Linear]) -> tuple[tuple[str, ...], str]:
    """The projections in their roles, and the activation between them."""
    *branches, down = (call.name for call in seen.calls)
    hidden, width = seen.calls[-1].arguments[0], linears[down].shape[-1]
    if {linears[name].shape[-2] * len(branches) for name in branches} != {2 * width}:
        raise Unproved("the widths of its projections do not fit together")
    x, *indices = seen.calls[0].arguments
    rows = mx.broadcast_shapes(x.shape[:-1], *((*i.shape, 1) for i in indices))
    if (hidden.shape, hidden.dtype) == ((*rows, width), seen.dtype):
        for order in permutations(branches):
            operands: list[Hashable] = [output_of(name) for name in order]
            if len(order) == 1:
                operands = [columns(operands[0], start, start + width) for start in (0, width)]
            known = _known_gates(operands[0], operands[1], seen.dtype)
            if activation := known.get((hidden.expression, hidden.stops)):
                return (*order, down), activation
    raise Unproved(f"its gate is not one of the known ones ({_listed(hidden)})")


@lru_cache(maxsize=256)
def _known_gates(gate: Hashable, up: Hashable, dtype: mx.Dtype) -> dict[Hashable, str]:
    known: dict[Hashable, str] = {}
    for inside in (dtype, mx.result_type(dtype, mx.float32)):  # constants round differently
        inputs = [(name, mx.zeros((2,), inside)) for name in (gate, up)]
        for name, fn in _GATES:
            [value] = results_of(lambda *pair, fn=fn: [fn(*pair)], inputs, dtype)
            known[value.expression, value.stops] = name
    return known


@lru_cache(maxsize=256)
def _routes(x: Any, indices: Any, out: str, width: int, dtype: mx.Dtype) -> list[list[Value]]:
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


def _first_projection(linears: list[Linear]) -> Linear | None:
    """A projection that could be a gate, going by shapes."""
    for first, *others in (p for n in (3, 2) for p in permutations(linears, n)):
        *up, down = others
        if up and up[0].shape != first.shape:
            continue
        if first.shape[-2] * len(others) == 2 * down.shape[-1]:
            return first
    return None


def _looks_gated(calls: list[Call], linears: dict[str, Linear]) -> bool:
    """Whether a projection reads two that share their input, or one that is twice as wide."""
    for last in calls:
        read = parts(last.arguments[0].expression)
        sources = [call for call in calls if output_of(call.name) in read]
        if any(a.arguments == b.arguments for a, b in combinations(sources, 2)) or any(
            linears[call.name].shape[-2] == 2 * last.arguments[0].shape[-1] for call in sources
        ):
            return True
    return False


def _mixes_tokens(module: nn.Module) -> bool:
    """Attention and recurrent layers can have an MLP's shapes. They are not worth reporting."""
    words = [type(module).__name__, *inspect.signature(module.__call__).parameters]
    return bool(re.search("attention|attn|cache|mask", " ".join(words), re.IGNORECASE))


def _listed(*values: Value) -> str:
    found = set().union(*(parts(value.expression) for value in values))
    if any(value.stops for value in values):
        found.add("StopGradient")
    ops = sorted(part for part in found if isinstance(part, str) and part[0].isupper())
    return ", ".join(ops) or f"it gives {values[0].dtype} of shape {values[0].shape}"
