"""The shapes that groups run in. Each must be traced once, so a known one is often reused."""

import math
from collections.abc import Iterable
from typing import NamedTuple

MIN_WIDTH = 16
MAX_SHAPES = 96  # each keeps its graph and some GPU buffers, and too many buffers end a run
USUAL_SHAPES = 30  # past this many, the price of another rises steeply


class Shape(NamedTuple):
    rows: int
    offset: int  # how many positions a shared start has covered already
    width: int
    scored: int  # how many positions go through the head: the counted ones, and some padding
    is_start: bool = False  # whether other groups go on from it
    checkpointed: int = 0  # how many of the blocks that have a backward pass, from the lowest up

    @property
    def positions(self) -> int:
        return self.rows * self.width

    @property
    def end(self) -> int:
        return self.offset + self.width


def grid_step(width: int) -> int:
    """Widths are multiples of 8, of 16 past 128, of 32 past 768, and of 64 past 2,048."""
    return 8 if width <= 128 else 16 if width <= 768 else 32 if width <= 2048 else 64


def start_width(most: int) -> int:
    """A start cannot be padded, so it is rounded down."""
    return most - most % (4 if most < 64 else grid_step(most))


def round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step


class KnownShapes:
    """The shapes that have been traced, and what a plan must pay for another.

    The price rises with their number, so they settle. When a plan makes do with a known shape, what
    that wastes is credited to the shape that it wanted. So one that is wanted often gets its trace.
    """

    def __init__(self, known: Iterable[list] = (), credits: Iterable[list] = ()) -> None:
        self.known = dict.fromkeys(Shape(*shape) for shape in known)  # the latest used comes last
        self._credits = {Shape(*shape): credit for shape, credit in credits}

    def price(self, usual: float, shape: Shape) -> float:
        if shape in self.known:
            return 0
        crowding = len(self.known) / USUAL_SHAPES
        return max(0, usual * (crowding / 4 + crowding**6) - self._credits.get(shape, 0))

    def record(self, used: list[Shape], wanted: list[Shape], waste: float) -> None:
        for shape in used:
            self._credits.pop(shape, None)
            self.known.pop(shape, None)
            self.known[shape] = None
        self.known = dict.fromkeys(list(self.known)[-MAX_SHAPES:])
        missed = [shape for shape in wanted if shape not in self.known]
        for shape in missed:
            self._credits[shape] = self._credits.get(shape, 0) + waste / len(missed)

    def as_lists(self) -> list[list]:
        """The arguments that make a copy of this."""
        credits = [[list(shape), credit] for shape, credit in self._credits.items()]
        return [[list(shape) for shape in self.known], credits]
