"""Try once, against a known answer, each thing that we rely on and MLX does not promise."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any


def trial(failure: str) -> Callable[[Callable[..., bool]], Any]:
    """Decorate a function that returns whether it got the known answer.

    It then runs once for each set of arguments. If it returns False or raises, the result is False
    and ``failure``, formatted with those arguments, is given as a warning.
    """

    def decorate(gets_known_answer: Callable[..., bool]) -> Any:
        @cache
        @wraps(gets_known_answer)
        def passes(*args: Any) -> bool:
            try:
                if gets_known_answer(*args):
                    return True
                cause = "its results are wrong"
            except Exception as error:  # another release of MLX may fail in any way
                cause = str(error)
            warnings.warn(f"{failure.format(*args)}: {cause}", RuntimeWarning, stacklevel=2)
            return False

        return passes

    return decorate
