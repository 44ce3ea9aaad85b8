"""Give the gated MLPs of any model the lean backward pass, in place."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..backend.calls import take_over
from ..backend.trees import arrays_in
from ..core.experts import gated_experts
from ..core.mlp import gated_mlp, lean_pays
from ..layer import SwiGLU
from ..proof.mlp import Unproved, prove, recognize
from ..settings import Settings, check_flag


@dataclass(frozen=True)
class Report:
    """What ``patch`` did. The root module's path is the empty string.

    Attributes:
        patched: The paths of the modules that have the lean backward pass.
        skipped: The path of each module that resembles a gated MLP, and why it was left alone.
    """

    patched: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for path in self.patched:
            groups["patched", _pattern(path), ""].append(path)
        for path, reason in self.skipped.items():
            groups["skipped", _pattern(path), reason].append(path)
        rows = [
            (verdict, len(paths), pattern if len(paths) > 1 else paths[0] or "(root)", reason)
            for (verdict, pattern, reason), paths in groups.items()
        ]
        width = max((len(row[2]) for row in rows), default=0)
        lines = [f"{v} {n:>4}  {where:<{width}}  {why}".rstrip() for v, n, where, why in rows]
        return "\n".join(lines) or "no gated MLP found"


def patch(
    model: nn.Module,
    *,
    recompute: bool = False,
    tile_tokens: int | None = None,
    strict: bool = False,
) -> Report:
    """Give every gated MLP in ``model`` the lean backward pass, without changing what it computes.

    Args:
        model: Any module. It is changed in place, and may itself be the MLP.
        recompute: Hold only each MLP's input, and work a tile at a time, for two more matmuls.
        tile_tokens: The most tokens in a tile, with ``recompute``. Default: from the shapes.
        strict: Raise ``ValueError`` and change nothing if a module would be skipped.
    """
    options = Settings(recompute=recompute, tile_tokens=tile_tokens)
    check_flag("strict", strict)
    report = Report([], {})
    chosen: list[tuple[nn.Module, type]] = []
    for path, module in _walk(model):
        try:
            if isinstance(module, SwiGLU):
                chosen.append((module, type(module)))
            elif recognize(stock := _stock_view(module)):
                chosen.append((module, type(stock)))
            else:
                continue
            report.patched.append(path)
        except Unproved as reason:
            report.skipped[path] = str(reason)
    if strict and report.skipped:
        raise ValueError(
            f"Expected to patch every gated MLP, but would skip these, so changed nothing:\n"
            f"{Report([], report.skipped)}"
        )
    if not chosen:
        warnings.warn(f"Nothing was patched in {type(model).__name__}:\n{report}", stacklevel=2)
    unpatch(model)
    for module, _ in chosen:
        if not isinstance(module, SwiGLU):
            _patched(module)._lean_options = options
        elif recompute:  # otherwise it keeps the options that it was built with
            vars(module).setdefault("_settings_before_patch", module.settings)
            module.settings = replace(options, activation=module.settings.activation)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo ``patch``. Weights and adapters stay as they are now."""
    for _, module in _walk(model):
        if stock := _stock_class(module):
            module.__class__ = stock
            vars(module).pop("_lean_options", None)
        if settings := vars(module).pop("_settings_before_patch", None):
            module.settings = settings


def _call_mlp(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if module.training and (out := _lean_call(module, args, kwargs)) is not None:
        return out
    return original(module, *args, **kwargs)


def _lean_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's result, or None if this call is too small to gain or cannot be proved.

    Anything may have changed since ``patch``: an attribute, a child, a global, the class, the
    shape of the input. So each call is proved anew, which under ``mx.compile`` means once.
    """
    arrays = arrays_in((args, kwargs))
    if not (arrays and lean_pays(arrays[0], module._lean_options.recompute)):
        return None
    try:
        recipe = prove(_stock_view(module), args, kwargs)
    except Unproved as reason:
        message = f"A patched {type(module).__name__} runs its original code, as {reason}."
        warnings.warn(message, stacklevel=3)
        return None
    layers = [module[name] for name in recipe.names]
    settings = replace(module._lean_options, activation=recipe.activation)
    if recipe.routed:
        return gated_experts(layers, arrays[0], arrays[1], settings)
    return gated_mlp(layers, arrays[0], settings)


def _stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_stock")


def _stock_view(module: nn.Module) -> nn.Module:
    """``module`` with the class that it had before ``patch``, sharing its children."""
    if not (stock := _stock_class(module)):
        return module
    view = dict.__new__(stock)
    dict.update(view, module)
    vars(view).update(vars(module))
    return view


def _patched(module: nn.Module) -> nn.Module:
    if not _stock_class(module):  # it may be at two paths
        take_over(module, _call_mlp, _stock=type(module), __reduce_ex__=_for_pickle)
    return module


def _for_pickle(module: nn.Module, protocol: int) -> Any:
    return _patched, (_stock_view(module),)


def _walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module with its path, in the order of definition."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an mlx.nn.Module, received {type(module).__name__}.")
    yield path, module
    children: Any = tree_flatten(module.children(), is_leaf=nn.Module.is_module)
    for name, child in children:
        yield from _walk(child, f"{path}.{name}" if path else name)


def _pattern(path: str) -> str:
    return ".".join("*" if step.isdigit() else step for step in path.split("."))
