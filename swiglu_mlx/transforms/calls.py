"""Take over the calls of one module, leaving its class and that class's other instances alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import mlx.nn as nn

from .trees import lasting_class, snapshot

# Called as handler(original_method, module, *args, **kwargs).
Handler = Callable[..., Any]

# By a module's id, and the method that the handler stands before.
_interceptors: dict[tuple[int, Any], Handler] = {}


def take_over(module: nn.Module, handler: Handler, method: str = "__call__", **extras: Any) -> None:
    """Send the calls of ``module``'s ``method`` to ``handler``.

    Python looks ``__call__`` up on the class, so the module gets a subclass of the same name, with
    any ``extras`` as further attributes. Subclasses are kept for reuse: make ``handler`` a
    top-level function. For a closure, use ``intercepting``.
    """
    module.__class__ = _subclass(type(module), handler, method, **extras)


def hand_back(module: nn.Module, handler: Handler) -> None:
    """Undo ``take_over``, if ``handler`` was the last to take over ``module``."""
    if handler_of(module) is handler:
        module.__class__ = type(module).__mro__[1]


@contextmanager
def intercepting(modules: Iterable[nn.Module], handler: Handler) -> Iterator[None]:
    """Inside, the calls of these modules go to ``handler``, which may be a closure. It nests.

    Their copies are not intercepted.
    """
    with ExitStack() as undo:
        for module in {id(module): module for module in modules}.values():
            kind, key = type(module), (id(module), type(module).__call__)
            take_over(module, _intercept, _lasting_class=lasting_class(module))
            _interceptors[key] = handler
            undo.callback(_interceptors.pop, key)
            undo.callback(object.__setattr__, module, "__class__", kind)
        yield


def _intercept(call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Classes are slow to make and to collect, so all closures share this one handler."""
    handler = _interceptors.get((id(module), call))
    return handler(call, module, *args, **kwargs) if handler else call(module, *args, **kwargs)


def handler_of(module: Any) -> Handler | None:
    """The last handler to take over ``module``, if any has."""
    return vars(type(module)).get("_handler")


def original_class(module: Any) -> Any:
    """The class that ``module`` had before anything took it over."""
    return next(kind for kind in type(module).__mro__ if "_handler" not in vars(kind))


def as_original(module: nn.Module) -> nn.Module:
    """A copy of ``module`` that has its original class, and shares its arrays and children."""
    twin = dict.__new__(original_class(module))
    dict.update(twin, module)
    vars(twin).update(vars(module))
    return twin


def original_copy(module: nn.Module) -> Any:
    """A copy in which nothing is taken over, for tracing, which cannot see custom functions."""
    copy = snapshot(module)
    for part in copy.modules():
        part.__class__ = original_class(part)
    return copy


@cache
def _subclass(kind: Any, handler: Handler, method: str, **extras: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return handler(getattr(kind, method), *args, **kwargs)

    members = {method: call, "_handler": handler, "__qualname__": kind.__qualname__, **extras}
    return type(kind.__name__, (kind,), members)
