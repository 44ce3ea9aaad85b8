"""Replace a library's function for a while, where models call it by name and no module does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any


@contextmanager
def replacing(library: ModuleType, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Inside, calls of ``library.name`` go to ``handler(original, *args, **kwargs)``."""
    original = getattr(library, name)
    if getattr(original, "func", None) is not handler:  # or it would handle its own calls
        setattr(library, name, partial(handler, original))
    try:
        yield
    finally:
        setattr(library, name, original)
