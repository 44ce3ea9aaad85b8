"""Find, in a function's bytecode, where it could change something that outlives its call."""

import dis
import re
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from ..transforms.calls import original_class

_ASSIGNMENT = re.compile(r"(STORE|DELETE)_(ATTR|GLOBAL)")
_ITEM_ASSIGNMENT = re.compile(r"(STORE|DELETE)_(SUBSCR|SLICE)")
_LOAD_VARIABLE = re.compile(r"LOAD_(FAST|DEREF)")
_STORE_VARIABLE = re.compile(r"STORE_(FAST|DEREF)")
# Python does not tell a profiler about calls to these.
_UPDATING_METHOD = re.compile(r"__(i(add|sub|mul|truediv|or)|(set|del)(item|attr)|next)__")


class Hazards(NamedTuple):
    assigns: str | None  # an attribute, a global or a nonlocal that it assigns to
    # By line, the variables whose values it updates in place. None stands for any other target.
    updates: dict[int, list[str | None]]
    type_checks: set[int]  # the lines that ask for an exact type, other than for a message


class _Step(NamedTuple):
    """One bytecode instruction."""

    name: str
    argument: Any
    line: int
    pushes: int  # by how much the stack grows


@lru_cache(maxsize=1024)
def hazards_in(code: CodeType) -> Hazards:
    steps = _steps(code)
    assigns, updates = None, defaultdict(list)
    for index, step in enumerate(steps):
        is_nonlocal = step.name == "STORE_DEREF" and step.argument in code.co_freevars
        if is_nonlocal or _ASSIGNMENT.match(step.name):
            assigns = step.argument
        elif step.name == "UPDATE" or _ITEM_ASSIGNMENT.match(step.name):
            updates[step.line].append(_updated_variable(steps, index))
        elif step.name in ("LOAD_ATTR", "LOAD_METHOD") and _UPDATING_METHOD.match(step.argument):
            updates[step.line].append(None)
    asks = {s.line for s in steps if s.name == "LOAD_GLOBAL" and s.argument == "type"}
    formats = {s.line for s in steps if s.name.startswith("FORMAT_")}
    return Hazards(assigns, dict(updates), asks - formats)


def asks_for_exact_types(module: Any) -> bool:
    """Whether the ``__call__`` of ``module`` uses ``type``, other than for a message."""
    code = getattr(original_class(module).__call__, "__code__", None)
    return code is not None and bool(hazards_in(code).type_checks)


def _updated_variable(steps: list[_Step], index: int) -> str | None:
    """The ``a`` of ``a += b`` or ``a[b] = c``, if it still has its value from the line's start."""
    update = steps[index]
    # Step back over the code for b, which leaves one value on the stack, or two for a slice.
    remaining = 2 if update.name == "STORE_SLICE" else 1
    while remaining > 0 and index > 1:
        index -= 1
        remaining -= steps[index].pushes
    target = steps[index - 1]
    rebound = any(
        _STORE_VARIABLE.match(step.name) and step.argument == target.argument
        for step in steps[:index]
        if step.line == update.line
    )
    return target.argument if _LOAD_VARIABLE.match(target.name) and not rebound else None


def _steps(code: CodeType) -> list[_Step]:
    """The instructions, with UPDATE for += and its like, and none that stands for two."""
    steps = []
    for one in dis.get_instructions(code):
        line: Any = one.positions and one.positions.lineno
        pair = re.findall(r"(?:LOAD|STORE)_FAST", one.opname)
        if len(pair) == 2:  # from Python 3.13
            for name, variable in zip(pair, one.argval, strict=True):
                steps.append(_Step(name, variable, line, 1 if name == "LOAD_FAST" else -1))
        elif one.opname != "EXTENDED_ARG":
            name = "UPDATE" if one.opname == "BINARY_OP" and "=" in one.argrepr else one.opname
            steps.append(_Step(name, one.argval, line, dis.stack_effect(one.opcode, one.arg)))
    return steps
