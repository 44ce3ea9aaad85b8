"""Build a backward pass now, and give it its gradients later.

A compiled function cannot stop halfway, but its results are lazy. So its backward pass is built on
blank arrays. They are written in place before that pass is computed, as a NumPy view could do.
"""

from typing import Any

import mlx.core as mx

from .autodiff import Arrays, with_vjp
from .ordering import barrier
from .switches import differentiating
from .trials import trial

Blanks = list[mx.array | None]


def awaiting_gradients(arrays: Arrays) -> tuple[mx.array, Blanks]:
    """A zero to add to the loss, and a list that holds a blank gradient for each array.

    Taking the loss's gradient puts the blanks there. An array that needs no gradient keeps None.
    """
    blanks: Blanks = [None] * len(arrays)

    def zero_for(index: int, array: mx.array) -> mx.array:
        def backward(array: mx.array, _: mx.array) -> Arrays:
            # The barriers keep mx.compile from merging two blanks, or fusing one into its reader.
            [nan] = barrier([mx.array(mx.nan)], array)
            [blanks[index]] = gradient = barrier([mx.full(array.shape, nan, array.dtype)])
            return gradient

        return with_vjp(lambda _: mx.array(0.0), backward, array)

    zeros = [zero_for(index, array) for index, array in enumerate(arrays)]
    return mx.stack([mx.array(0.0), *zeros]).sum(), blanks


def fill(blanks: Arrays, values: Arrays) -> None:
    """Write ``values`` into ``blanks``. It waits for both to be computed."""
    values = [
        mx.contiguous(value.astype(blank.dtype))
        for blank, value in zip(blanks, values, strict=True)
    ]
    mx.eval(blanks, values)
    for blank, value in zip(blanks, values, strict=True):
        if blank.size:
            _bytes_of(blank)[:] = _bytes_of(value)


def _bytes_of(array: mx.array) -> memoryview:
    return memoryview(array.flatten().view(mx.uint8))  # type: ignore[arg-type]


@trial("MLX's arrays cannot be filled in later, so a start that rows share runs once for each row")
def can_fill() -> bool:
    blanks: Blanks = []

    def loss(x: mx.array) -> mx.array:
        nonlocal blanks
        zero, blanks = awaiting_gradients([2 * x, 3 * x])
        return zero

    x = mx.ones(4)
    with differentiating():
        results: Any = mx.compile(lambda x: (mx.grad(loss)(x), blanks))(x)
    grad, given = results
    fill(given, [x, 10 * x])
    return bool(mx.allclose(grad, 32 * x))
