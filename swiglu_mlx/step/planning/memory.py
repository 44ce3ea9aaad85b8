"""Predict a group's memory from small measured runs, and checkpoint as little as makes it fit.

This is plain Python. The measuring is handed in.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from .shapes import Shape, round_up

FIRST_WIDTHS = (32, 64)
CLOSE_ENOUGH = 1.2  # a width this near to a measured one is not worth measuring
DOUBT = 0.3  # past what was measured, a cost is taken to grow faster by this power of the width
MARGIN = 1.03
SAFELY_BELOW = 3  # a prediction this many times below the room needs no closer measurement


class Footprint(NamedTuple):
    """In bytes, for one row."""

    held: float  # by each block, from the forward pass until its backward pass
    working: float  # besides, at the peak


class Curve:
    """The footprint of one part of the model at any width, from those that were measured."""

    def __init__(
        self, measure: Callable[[int, float], Footprint], blocks: int, widest: int
    ) -> None:
        """``measure(width, expected_peak)`` runs this many ``blocks``, at up to ``widest``."""
        self._measure, self._blocks, self._widest = measure, blocks, widest
        self._measured: dict[int, Footprint] = {}
        self.at = cache(self._predict)

    def _predict(self, width: int) -> Footprint:
        for first in FIRST_WIDTHS:
            if first not in self._measured:
                self._measured[first] = self._measure(first, 0)
        widths = sorted(self._measured)
        held, working = zip(*map(self._measured.get, widths), strict=True)
        doubt = 0 if widths[-1] == self._widest else DOUBT
        return Footprint(*(_estimate(widths, sizes, width, doubt) for sizes in (held, working)))

    def learn_towards(self, wanted: int, room: float) -> bool:
        """Measure a width nearer to ``wanted``, if that is worth it and is sure to fit."""
        wanted = min(round_up(wanted, FIRST_WIDTHS[0]), self._widest)
        below = max((w for w in (*FIRST_WIDTHS, *self._measured) if w <= wanted), default=wanted)
        for growth in (2, 1.5, 1.25):
            width = min(wanted, round_up(int(growth * below), FIRST_WIDTHS[0]))
            held, working = self.at(width)
            peak = MARGIN * (self._blocks * held + working)
            is_new = width > CLOSE_ENOUGH * below or below < width == self._widest
            if is_new and peak <= room:
                self._measured[width] = self._measure(width, peak)
                self.at.cache_clear()
                return True
        return False


def _estimate(widths: list[int], sizes: tuple[float, ...], width: int, doubt: float) -> float:
    """The size at ``width``, erring high. Attention may make it grow with the width's square."""
    if width <= widths[0]:
        return sizes[0]
    after = bisect_left(widths, width)
    if after < len(widths):
        (a, b), (at_a, at_b) = widths[after - 1 : after + 1], sizes[after - 1 : after + 1]
        between = at_a + (at_b - at_a) * (width - a) / (b - a)
        # It may grow until tiles take over, and then drop.
        return at_b if width == b else max(between, at_a * width / a)
    # A parabola through three sizes that are well apart. With only two, the third is 0 at 0.
    points = [*zip([0, *widths], [0, *sizes], strict=True)]
    c, at_c = points[-1]
    b, at_b = max(point for point in points if 1.5 * point[0] <= c)
    a, at_a = max(point for point in points if 1.5 * point[0] <= b)
    slope = max(0, at_c - at_b) / (c - b)
    bend = max(0, slope - max(0, at_b - at_a) / (b - a)) / (c - a)
    beyond = at_c + (width - c) * (slope + bend * (width - b))
    return max(beyond, at_c * width / c) * (width / c) ** doubt if doubt else beyond


class Curves(NamedTuple):
    plain: Curve
    checkpointed: Curve  # whose MLP also works in tiles
    head: Curve  # by the positions scored
    tiled_head: Curve  # as it runs above checkpointed blocks
    state: Callable[[int], float]  # the bytes of a block's cache, after so many positions


class Memory:
    """What groups need, in a model with ``frozen`` blocks and then ``blocks`` that are not."""

    def __init__(self, frozen: int, blocks: int, checkpoint_all: bool, curves: Curves) -> None:
        self._frozen, self.blocks, self._curves = frozen, blocks, curves
        self.least_checkpointed = blocks if checkpoint_all else 0
        self.margin = MARGIN
        self.room_to_learn = 0.0

    def fit(self, shape: Shape, room: float, follower: Shape | None = None) -> Shape | None:
        """``shape`` with the fewest blocks checkpointed that fit in ``room``, if any number does.

        A start also leaves room for ``follower`` to run at full speed, if it can.
        """
        fastest = shape._replace(checkpointed=self.least_checkpointed)
        if room == math.inf:
            return fastest

        def fits(choice: Shape) -> bool:
            if follower and choice.checkpointed < self.blocks:
                behind = follower._replace(checkpointed=self.least_checkpointed)
                if self.held(choice) + self.peak(behind) > room:
                    return False
            return self.peak(choice) <= room

        def is_doubtful() -> bool:
            return SAFELY_BELOW * self.peak(fastest) > room or not fits(fastest)

        while is_doubtful() and self.learn(fastest):
            pass
        if fits(fastest):
            return fastest
        while self.learn(shape._replace(checkpointed=self.blocks)):
            pass
        counts = range(self.least_checkpointed, self.blocks + 1)
        return next(filter(fits, (shape._replace(checkpointed=n) for n in counts)), None)

    def learn(self, shape: Shape) -> bool:
        """Measure something nearer to ``shape``, if there is anything left that is worth it."""
        curves, room = self._curves, self.room_to_learn
        blocks = curves.checkpointed if shape.checkpointed else curves.plain
        learned = blocks.learn_towards(shape.end, room)
        return self._head(shape).learn_towards(shape.scored, room) or learned

    def held(self, shape: Shape) -> float:
        """What ``shape`` keeps between its forward pass and its backward pass."""
        plain = (self.blocks - shape.checkpointed) * self._held(self._curves.plain, shape)
        return self.margin * (plain + self._held_below_plain_blocks(shape))

    def peak(self, shape: Shape) -> float:
        """The backward pass meets the head, then the plain blocks, then the checkpointed ones."""
        curves = self._curves
        at_top = self._head(shape).at(shape.scored).working if shape.scored else 0
        if shape.checkpointed < self.blocks or not self.blocks:
            at_top = max(at_top, self._working(curves.plain, shape))
        lower = self._held_below_plain_blocks(shape)
        if shape.checkpointed:
            lower += self._working(curves.checkpointed, shape)
        return max(self.held(shape) + self.margin * at_top, self.margin * lower)

    def _head(self, shape: Shape) -> Curve:
        return self._curves.tiled_head if shape.checkpointed else self._curves.head

    def _held_below_plain_blocks(self, shape: Shape) -> float:
        held = shape.checkpointed and shape.checkpointed * self._held(
            self._curves.checkpointed, shape
        )
        caches = 0
        if shape.is_start:  # every block's, and blanks for the gradients
            caches += self._frozen + 2 * self.blocks
        if shape.offset:  # a copy for each row, and the gradient and its sum in float32
            caches += (shape.rows + 4) * self.blocks
        return held + (caches and caches * self._curves.state(shape.end))

    def _held(self, curve: Curve, shape: Shape) -> float:
        held = curve.at(shape.end).held
        if shape.offset:  # a late position may need more than the average
            held *= min(1, shape.width * _growth(curve, shape.end) / shape.end)
        return shape.rows * held

    def _working(self, curve: Curve, shape: Shape) -> float:
        each, as_one_row = curve.at(shape.end), curve.at(shape.rows * shape.end)
        return min(shape.rows * each.working, as_one_row.working)


def _growth(curve: Curve, width: int) -> float:
    """1 if what is held grows with the width, and 2 if it grows with its square."""
    whole, half = curve.at(width).held, curve.at(width // 2).held
    return min(2, max(1, math.log2((whole + 1) / (half + 1))))
