"""Let the identical blocks of a model share a proof, within one trace of the step."""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.nn as nn

from ..transforms.switches import differentiating
from ..transforms.trees import outline
from .effects import names_outside_state

Result = TypeVar("Result")


def shared(proof: Callable[..., Result], module: nn.Module, *args: Any) -> Result:
    """``proof(module, *args)``, or its result for a call that differed only in arrays' numbers."""
    proved = differentiating.notes()
    if proved is None:
        return proof(module, *args)
    call = outline((proof, module, args))
    for earlier_call, result in proved:
        if earlier_call == call:
            return result
    result = proof(module, *args)
    if not names_outside_state(module):
        proved.append((call, result))
    return result
