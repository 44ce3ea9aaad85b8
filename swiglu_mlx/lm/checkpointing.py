"""Gradient checkpointing of whole blocks, which unlike ``mx.checkpoint`` replays their dropout."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend.autodiff import delayed_until, is_floating, vjp_of_floats, with_vjp
from ..backend.randomness import current_key, replaying
from ..backend.trees import arrays_in, map_arrays, with_arrays

Arrays = list[mx.array]


@contextmanager
def checkpointing(blocks: Iterable[Any]) -> Iterator[None]:
    """Inside, modules of these blocks' classes hold only their inputs for the backward pass."""
    with ExitStack() as undo:
        for kind, call in {type(block): type(block).__call__ for block in blocks}.items():
            if "__call__" in vars(kind):
                undo.callback(setattr, kind, "__call__", call)
            else:
                undo.callback(delattr, kind, "__call__")
            kind.__call__ = _checkpointed(call)
        yield


def _checkpointed(call: Callable[..., Any]) -> Callable[..., Any]:
    def checkpointed_call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not block.training:
            return call(block, *args, **kwargs)
        if not _is_plain((*args, *kwargs.values())):
            message = "is not checkpointed, as it is given a cache or another mutable object."
            warnings.warn(f"{type(block).__name__} {message}", stacklevel=2)
            return call(block, *args, **kwargs)

        def run(params: Any, args: Any, kwargs: Any) -> Any:
            original = block.trainable_parameters()
            try:
                return call(block.update(params), *args, **kwargs)
            finally:
                block.update(original)

        return _checkpoint(run, block.trainable_parameters(), args, kwargs)

    return checkpointed_call


def _is_plain(value: Any) -> bool:
    """Whether ``value`` is no cache or the like, through which gradients would pass unseen."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, mx.array | int | float | str | None)


def _checkpoint(fn: Callable[..., Any], params: Any, *others: Any) -> Any:
    """``fn(params, *others)``, run again in the backward pass. All may be any tree."""
    count = len(arrays_in(params))
    result: list[Any] = []  # for its structure, as a custom function returns only arrays

    def forward(arrays: Arrays, key: mx.array) -> Arrays:
        with replaying(key) if result else nullcontext():  # the first run advances the generator
            output = fn(*with_arrays([params, *others], arrays))
        result[:] = [map_arrays(lambda *_: mx.array(0), output)]
        return arrays_in(output)

    def backward(arrays: Arrays, key: mx.array, d_outputs: Arrays) -> Any:
        d_outputs = list(filter(is_floating, d_outputs))
        # The second run waits for its turn, and mx.compile cannot merge it with the first.
        key, *inputs = (delayed_until(array, *d_outputs) for array in [key, *arrays[count:]])
        _, grads = vjp_of_floats(
            lambda arrays: list(filter(is_floating, forward(arrays, key))),
            arrays[:count] + inputs,
            d_outputs,
        )
        # MLX would leave the parameters' gradients for last, and hold their operands until then.
        d_params = grads[:count]
        return d_params + [delayed_until(grad, *d_params) for grad in grads[count:]], mx.zeros_like(
            key
        )

    outputs = with_vjp(forward, backward, arrays_in([params, *others]), current_key())
    return with_arrays(result[0], (a if is_floating(a) else mx.stop_gradient(a) for a in outputs))
