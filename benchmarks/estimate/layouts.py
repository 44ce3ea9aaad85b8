"""Where an array's elements lie in its buffer. That decides which ops must copy it first."""

import math
from functools import cache
from typing import NamedTuple

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape

    @property
    def stored(self) -> int:
        """How many elements it reads: a broadcast axis counts once."""
        return _stored(self)

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last. MLX counts them all as touched."""
        return 1 + sum((size - 1) * stride for size, stride in _long_axes(self))

    def lies_like(self, other: "Layout") -> bool:
        return _long_axes(self) == _long_axes(other)

    def is_row_major(self) -> bool:
        return self.lies_like(row_major(self.shape))

    def is_matrix(self) -> bool:
        """Whether a matmul can read it in place, transposed or not."""
        return 1 in self.strides[-2:] or self.is_row_major()

    def transposed(self, axes: list[int]) -> "Layout":
        return Layout(*(tuple(values[axis] for axis in axes) for values in self))

    def sliced(self, shape: Shape, steps: list[int]) -> "Layout":
        """With no ``steps``, the elements are neighbours."""
        steps = steps or [1] * len(shape)
        return Layout(shape, tuple(map(math.prod, zip(self.strides, steps, strict=True))))

    def broadcast(self, shape: Shape) -> "Layout":
        kept = [stride if size > 1 else 0 for size, stride in zip(*self, strict=True)]
        return Layout(shape, (0,) * (len(shape) - len(kept)) + tuple(kept))

    def reshaped(self, shape: Shape) -> "Layout | None":
        """None if that takes a copy: if a new axis would span two that are not evenly spaced."""
        if self.is_row_major() or 0 in shape:
            return row_major(shape)
        runs: list[list[int]] = []  # the size and stride of each stretch of evenly spaced axes
        for size, stride in _long_axes(self):
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append([size, stride])
        strides = []
        for size in shape:
            if size == 1:
                strides.append(0)
                continue
            if runs[0][0] % size:
                return None
            runs[0][0] //= size
            strides.append(math.prod(runs[0]))
            if runs[0][0] == 1:
                runs.pop(0)
        return Layout(shape, tuple(strides))


@cache
def row_major(shape: Shape) -> Layout:
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


@cache
def _stored(layout: Layout) -> int:
    return math.prod(size for size, stride in zip(*layout, strict=True) if stride or not size)


@cache
def _long_axes(layout: Layout) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(*layout, strict=True) if size != 1]
