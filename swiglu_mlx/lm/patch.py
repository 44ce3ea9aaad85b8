"""Give the gated MLPs and the adapters of any model the lean backward pass, in place."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from .. import device
from ..core.linears import kind_of, logical_shape
from ..layer import SwiGLU
from ..proof.effects import asks_for_identity
from ..proof.mlp import Unproved
from ..proof.projections import linears_of, looks_adapted
from ..proof.recognize import recognize, why_not_repeatable
from ..settings import Settings, check_flag
from ..transforms.calls import (
    Handler,
    as_original,
    hand_back,
    handler_of,
    original_class,
    take_over,
)
from .patch_calls import call_adapter, call_layer, call_matrix, call_mlp
from .patch_report import Report

# For each role that a module can have: what takes over, and which method. Pickles hold these names.
_ROLES: dict[str, tuple[Handler, str]] = {
    "mlp": (call_mlp, "__call__"),  # a module that was proved to be a gated MLP
    "swiglu": (call_layer, "__call__"),  # our own layer, with projections of unknown class
    "adapter": (call_adapter, "__call__"),  # an adapted projection outside an MLP
    "matrix": (call_matrix, "__call__"),  # a plain or quantized Linear
    "embedding": (call_matrix, "as_linear"),
}


def patch(
    model: nn.Module,
    *,
    recompute: bool = False,
    tile_tokens: int | None = None,
    strict: bool = False,
) -> Report:
    """Give every gated MLP and adapter in ``model`` the lean backward pass.

    What the model computes does not change. On a CPU, its other projections also get faster.

    Args:
        model: Any module. It is changed in place, and may itself be the MLP.
        recompute: Hold only each MLP's input, and work a tile at a time, for two more matmuls.
        tile_tokens: The most tokens in a tile, with ``recompute``. Default: from the shapes.
        strict: Raise ``ValueError`` and change nothing if an MLP would be skipped.
    """
    options = Settings(recompute=recompute, tile_tokens=tile_tokens)
    check_flag("strict", strict)
    _check_module(model)
    report = Report()
    chosen = list(_choose(model, "", report))
    if strict and report.skipped:
        raise ValueError(
            f"Expected to patch every gated MLP, but would skip these, so changed nothing:\n"
            f"{Report(skipped=report.skipped)}"
        )
    if not (report.patched or report.projections):
        warnings.warn(f"Nothing was patched in {type(model).__name__}:\n{report}", stacklevel=2)
    unpatch(model)
    for module, role in chosen:
        if role != "swiglu" or _has_unknown_projections(module):
            _patched(module, role)
        if role == "mlp":
            module._lean_options = options
        elif role == "swiglu" and recompute:  # otherwise it keeps the options it was built with
            vars(module).setdefault("_settings_before_patch", module.settings)
            module.settings = replace(options, activation=module.settings.activation)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo ``patch``. Weights and adapters stay as they are now."""
    _check_module(model)
    for module in model.modules():
        for handler, _ in _ROLES.values():
            hand_back(module, handler)
        vars(module).pop("_lean_options", None)
        if settings := vars(module).pop("_settings_before_patch", None):
            module.settings = settings


def _choose(
    module: nn.Module, path: str, report: Report, may_take_over: bool = True
) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module to patch, with its role, in order of definition. Fill in ``report``."""
    role = _role_as_mlp(module, path, report)
    if role is None and may_take_over:
        role = _role_as_projection(module, path, report)
    if role:
        yield module, role
    # We do the work of an MLP's projections and of a known adapter's base without calling them.
    # And code that asks for an exact type could tell that a child has been taken over.
    leave_children = role in ("mlp", "swiglu") or kind_of(module) or asks_for_identity(module)
    children: Any = tree_flatten(module.children(), is_leaf=nn.Module.is_module)
    for name, child in children:
        is_part_of_an_adapter = looks_adapted(child) and looks_adapted(module)
        may_take_child = not (leave_children or is_part_of_an_adapter)
        yield from _choose(child, _joined(path, name), report, may_take_child)


def _role_as_mlp(module: nn.Module, path: str, report: Report) -> str | None:
    if isinstance(module, SwiGLU):
        role, projections = "swiglu", tuple(linears_of(module))
    else:
        try:
            recipe = recognize(module)
        except Unproved as reason:
            report.skipped[path] = str(reason)
            return None
        if recipe is None:
            return None
        role, projections = "mlp", recipe.names
    report.patched.append(path)
    for name in projections:
        _note_smaller_gain(module[name], _joined(path, name), report)
    return role


def _role_as_projection(module: nn.Module, path: str, report: Report) -> str | None:
    if kind_of(module) in ("dense", "quantized"):
        # These gain only speed, and not on every device. Where not, they keep their exact type.
        if not device.traits().has_slow_matmuls or len(logical_shape(module)) != 2:
            return None
        return "embedding" if hasattr(module, "as_linear") else "matrix"
    if not looks_adapted(module):
        return None
    _note_smaller_gain(module, path, report)
    if path in report.smaller_gain:
        return None
    report.projections.append(path)
    return "adapter"


def _has_unknown_projections(layer: nn.Module) -> bool:
    return not all(kind_of(layer[name]) for name in linears_of(layer))


def _note_smaller_gain(projection: nn.Module, path: str, report: Report) -> None:
    """Report ``projection`` if we neither know its class nor may run it twice."""
    if kind_of(projection) is None and (reason := why_not_repeatable(projection)):
        kind = original_class(projection)
        report.smaller_gain[path] = (
            f"{kind.__module__}.{kind.__qualname__} holds what it did before, as {reason}"
        )


def _patched(module: nn.Module, role: str = "mlp") -> nn.Module:
    """Take ``module`` over. Pickles name this function, so it cannot move."""
    handler, method = _ROLES[role]
    if handler_of(module) is not handler:  # it may be at two paths
        take_over(
            module, handler, method, _role=role, _lean_options=Settings(), __reduce_ex__=_for_pickle
        )
    return module


def _for_pickle(module: nn.Module, protocol: int) -> Any:
    """Pickle cannot find our subclass by name, so it gets the original and how to patch it."""
    return _patched, (as_original(module), module._role)


def _check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an mlx.nn.Module, received {type(model).__name__}.")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
