"""Run other people's code for its result alone, stopping it before it has a side effect."""

import dis
import gc
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx

_WRITES = {
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "SUBSCR")
} | {"STORE_SLICE"}
_HARMLESS_BUILTINS = {
    *("abs", "all", "any", "callable", "divmod", "getattr", "hasattr", "isinstance", "len"),
    *("max", "min", "pow", "round", "sum", "get", "items", "keys", "values"),
}


class SideEffect(BaseException):  # so that the code under watch does not catch it
    """What the code was about to do."""


def call_purely(fn: Callable[[], Any], trusted: CodeType | None = None) -> Any:
    """Return ``fn()``, or raise ``SideEffect`` on reaching code that may write outside its locals.

    This is a check on ordinary code, not a sandbox. The code ``trusted`` may do as it likes.
    """

    def watch(frame: FrameType, event: str, builtin: Any) -> None:
        if frame.f_code is trusted or frame.f_globals is globals():
            return
        effect = None
        if event == "call":
            effect = _first_hazard(frame.f_code)
        elif event == "c_call" and not _is_harmless(builtin):
            effect = f"calls {builtin.__qualname__}"
        if effect and not _handles_signal(frame):
            raise SideEffect(f"{frame.f_code.co_qualname} {effect}")

    previous: Any = sys.getprofile()
    state: Any = mx.random.state
    key = state[0]
    collecting = gc.isenabled()
    gc.disable()  # a finalizer would look like the watched code
    sys.setprofile(watch)
    try:
        return fn()
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile, before Python 3.12
            previous.enable()
        if collecting:
            gc.enable()
        if state[0] is not key:  # a draw replaces the array
            state[0][...] = key
            raise SideEffect("it draws random numbers, as dropout does")


@lru_cache(maxsize=1024)
def _first_hazard(code: CodeType) -> str | None:
    for step in dis.get_instructions(code):
        if step.opname in _WRITES or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            return f"assigns to {step.argval or 'an item'}"
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            return "asks for an exact type"  # which a stand-in would answer wrongly
    return None


def _is_harmless(builtin: Callable[..., Any]) -> bool:
    owner = getattr(builtin, "__self__", None)
    return (
        builtin.__module__ == "math"
        or isinstance(owner, str)
        or (builtin.__name__ in _HARMLESS_BUILTINS and builtin.__module__ in (None, "builtins"))
    )


def _handles_signal(frame: FrameType | None) -> bool:
    """Whether a signal handler is running. It is given the frame that it interrupted."""
    while frame and frame.f_back:
        for value in frame.f_locals.values():
            if any(v is frame.f_back for v in (value if type(value) is tuple else [value])):
                return True
        frame = frame.f_back
    return False
