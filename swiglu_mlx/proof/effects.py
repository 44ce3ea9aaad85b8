"""Run other people's code for its result alone, stopping it before it has a side effect.

A proof runs a module's code an extra time, and the lean path then does not run it at all. So a
side effect would be repeated or lost. Python reports each function, line and builtin to a
``_Watcher`` just before it runs. The code may change only what it has made itself.

This is a check on ordinary code, not a sandbox.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, CodeType, FrameType, MethodType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.private import generator_state, overwrite_generator_state
from ..transforms.randomness import can_replay
from ..transforms.trials import trial
from .hazards import hazards_in
from .outside import setting_read_by

_HARMLESS_BUILTINS = {
    *("abs", "all", "any", "callable", "divmod", "getattr", "hasattr", "isinstance", "len"),
    *("max", "min", "pow", "round", "sorted", "sum", "get", "items", "keys", "values"),
}
_IMMUTABLE = (Number, str, tuple)
_NEVER_A_VIEW = (list, dict, set, mx.array)  # unlike a NumPy array, which may share its data


class SideEffect(BaseException):  # so that the code under watch does not catch it
    """What the code was about to do."""


def call_purely(
    fn: Callable[[], Any], trusted: CodeType | None = None, may_read_outside: bool = True
) -> Any:
    """Return ``fn()``, or raise ``SideEffect``. The code ``trusted`` may do as it likes."""
    if not _can_watch():
        raise SideEffect("this release of Python cannot watch it")
    return _Watcher(trusted, may_read_outside).run(fn)


def call_without_drawing(fn: Callable[[], Any]) -> Any:
    """Return ``fn()``. If it draws random numbers, undo that and raise ``SideEffect``."""
    if not can_replay():
        raise SideEffect("this release of MLX does not show whether it draws random numbers")
    key = generator_state()
    try:
        return fn()
    finally:
        if generator_state() is not key:
            overwrite_generator_state(key)
            raise SideEffect("it draws random numbers, as dropout does")


class _Watcher:
    def __init__(self, trusted: CodeType | None = None, may_read_outside: bool = True) -> None:
        self.may_read_outside = may_read_outside
        self.trusted = (trusted, nn.Module.__getattr__.__code__, _Watcher.run.__code__)
        self.made: dict[int, Any] = {}  # by id, what the code has made and so may change

    def run(self, fn: Callable[[], Any]) -> Any:
        profiler: Any = sys.getprofile()
        tracer, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # a finalizer would look like the watched code
        sys.setprofile(self.before_builtin)
        sys.settrace(self.before_function)
        try:
            return fn()
        finally:
            sys.settrace(tracer)
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile, before Python 3.12
                profiler.enable()
            if collecting:
                gc.enable()

    def before_function(self, frame: FrameType, *_: Any) -> Any:
        if frame.f_code in self.trusted:
            return None
        if name := hazards_in(frame.f_code).assigns:
            _stop(frame, f"assigns to {name}")
        if not self.may_read_outside and (name := setting_read_by(frame)):
            _stop(frame, f"reads {name}, which could change before the backward pass")
        for value in _values_named_by(frame):
            if _changes_unseen(value):
                _stop(frame, f"uses a {type(value).__name__}, which it could change unseen")
        return self.before_line

    def before_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self.note_new_values(frame)
            hazards = hazards_in(frame.f_code)
            for name in hazards.updates.get(frame.f_lineno, ()):
                if not (name and self.may_change(frame.f_locals.get(name))):
                    _stop(frame, f"updates {name or 'something'} in place")
            if frame.f_lineno in hazards.type_checks:  # a stand-in would answer wrongly
                _stop(frame, "asks for an exact type")
        return self.before_line

    def before_builtin(self, frame: FrameType, event: str, builtin: Any) -> None:
        if event != "c_call" or frame.f_code in self.trusted or _is_harmless(builtin):
            return
        if not self.may_change(builtin.__self__):
            _stop(frame, f"calls {builtin.__qualname__}")

    def may_change(self, value: Any) -> bool:
        return isinstance(value, _IMMUTABLE) or id(value) in self.made

    def note_new_values(self, frame: FrameType) -> None:
        """A value that only a local variable refers to cannot be seen from outside the call."""
        for name in set(frame.f_locals).difference(frame.f_code.co_freevars):
            if (
                _references(frame, name) == _REFERENCES_IF_UNSHARED
                and type(frame.f_locals[name]) in _NEVER_A_VIEW
            ):
                self.made[id(frame.f_locals[name])] = frame.f_locals[name]


def _references(frame: FrameType, name: str) -> int:
    return sys.getrefcount(frame.f_locals[name])


def _references_to_a_lone_value() -> int:
    lone: list[Any] = []  # noqa: F841
    return _references(sys._getframe(), "lone")


_REFERENCES_IF_UNSHARED = _references_to_a_lone_value()


def _stop(frame: FrameType, effect: str) -> None:
    if not _handles_signal(frame):
        raise SideEffect(f"{frame.f_code.co_qualname} {effect}")


def _is_harmless(builtin: Any) -> bool:
    return builtin.__module__ == "math" or (
        builtin.__name__ in _HARMLESS_BUILTINS and builtin.__module__ in (None, "builtins")
    )


def _values_named_by(frame: FrameType) -> list[Any]:
    """The function's variables and globals, and such attributes of them as it names."""
    names = frame.f_code.co_names
    # A comprehension gets its own iterator, in a variable called ".0".
    found = [value for name, value in frame.f_locals.items() if name.isidentifier()]
    found += [frame.f_globals[name] for name in names if name in frame.f_globals]
    seen = set()
    for value in found:  # which grows meanwhile
        if id(value) not in seen:
            seen.add(id(value))
            for members in (value, getattr(value, "__dict__", None)):
                if isinstance(members, dict):
                    found += [members[name] for name in names if name in members]
    return found


def _changes_unseen(value: Any) -> bool:
    """Whether compiled code can change ``value``, or act through it, with no word from Python."""
    if isinstance(value, partial):
        return isinstance(value.func, BuiltinFunctionType) and not _is_harmless(value.func)
    kind = type(value.__self__ if isinstance(value, MethodType) else value)
    is_numpy_state = kind.__name__ == "ndarray" or kind.__module__.startswith("numpy.random")
    return is_numpy_state or isinstance(value, Iterator)


def _handles_signal(frame: FrameType | None) -> bool:
    """Whether a signal handler is running. It is given the frame that it interrupted."""
    while frame and frame.f_back:
        for value in frame.f_locals.values():
            if any(v is frame.f_back for v in (value if type(value) is tuple else [value])):
                return True
        frame = frame.f_back
    return False


@trial("Side effects cannot be watched for, so models run their original code")
def _can_watch() -> bool:
    """Bytecode and reference counts vary with the release of Python."""
    outside: list[int] = []

    def extend(make: Callable[[], list[int]]) -> None:
        items = make()
        items += [1]

    _Watcher().run(partial(extend, list))
    with suppress(SideEffect):
        _Watcher().run(partial(extend, lambda: outside))
    return not outside
