"""Guard against settings outside a module, such as a global, that change before it runs again.

A backward pass runs after the loss has returned. If code that it repeats reads another value by
then, as under ``with adapter_strength(-1):``, the gradient is that of another function.
"""

from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

_FIXED_PACKAGES = ("mlx", "math", __name__.partition(".")[0])
_NOT_SETTINGS = (ModuleType, property, mx.Dtype, mx.array)  # a captured array has its own check


def setting_read_by(frame: FrameType) -> str | None:
    """The name of a value that this function may read, and that a module's copy does not keep."""
    if _is_fixed(frame.f_globals.get("__name__", "")):
        return None
    names = frame.f_code.co_names
    outside = {name: frame.f_globals[name] for name in names if name in frame.f_globals}
    outside |= {name: frame.f_locals.get(name) for name in frame.f_code.co_freevars}
    for owner in [*frame.f_locals.values(), *outside.values()]:
        if isinstance(owner, nn.Module):
            shared = {name: value for name, value in vars(owner).items() if not _is_copied(value)}
            outside |= {name: shared[name] for name in names if name in shared}
            owner = type(owner)
        if isinstance(owner, type) or (
            isinstance(owner, ModuleType) and not _is_fixed(owner.__name__)
        ):
            outside |= {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    settings = (name for name, value in outside.items() if _is_setting(value))
    return next(settings, None)


def refusing_changes(describe: Callable[[], Any], name: str) -> Callable[[], None]:
    """A check that raises once ``describe()``, a module's ops, differs from what it is now."""
    first = describe()

    def check() -> None:
        if describe() != first:
            raise RuntimeError(
                f"{name} computes something else in the backward pass than in the forward pass, so "
                "its gradient would be wrong. A global or a config that it reads has changed in "
                "between. Keep that setting in an attribute of the module itself."
            )

    return check


def _is_fixed(package: str) -> bool:
    return package.partition(".")[0] in _FIXED_PACKAGES


def _is_copied(value: Any) -> bool:
    return isinstance(value, int | float | str | None)


def _is_setting(value: Any) -> bool:
    return not (callable(value) or isinstance(value, _NOT_SETTINGS))
