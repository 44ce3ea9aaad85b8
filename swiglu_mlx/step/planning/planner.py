"""Cut rows into the groups that cost least to run. This is plain Python, and needs no model.

Costs are in positions: the work of taking one token through the blocks, forward and back.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import NamedTuple

from .memory import Memory
from .rows import Row, common_length
from .shapes import MIN_WIDTH, Shape, grid_step, round_up, start_width

MAX_NESTED_STARTS = 2  # a system prompt for all rows, then a prompt for some of them
HEAD_WASTE = 0.04  # the most work, next to the blocks', that the head spends on padding

Rows = tuple[int, ...]  # indices into the rows being planned


class Costs(NamedTuple):
    group: float  # running one more group, as every weight is read again
    trace: float  # the usual price of tracing one more shape
    head: float  # scoring one position
    frozen: float  # the part of a position's work that is in the frozen blocks
    checkpoint: float  # running one block again, for one position
    gradient_sum: int = 0  # in full tuning, how many positions take as much memory as a sum does

    @property
    def has_large_gradients(self) -> bool:
        """As in full tuning, where a float32 copy of them would matter."""
        return self.gradient_sum >= 64


class Group(NamedTuple):
    """One call of the model. A shared start runs one row, on behalf of all its ``rows``."""

    shape: Shape
    rows: Rows
    followers: tuple["Group", ...] = ()  # the groups that go on from this start


class Plan(NamedTuple):
    cost: float
    groups: tuple[Group, ...]

    @property
    def shapes(self) -> list[Shape]:
        return [group.shape for group in all_groups(self.groups)]

    def __add__(self, other: "Plan") -> "Plan":  # type: ignore[override]
        return Plan(self.cost + other.cost, self.groups + other.groups)


NOTHING, IMPOSSIBLE = Plan(0, ()), Plan(math.inf, ())


def all_groups(groups: Sequence[Group]) -> Iterator[Group]:
    for group in groups:
        yield group
        yield from all_groups(group.followers)


@dataclass
class Planner:
    """Plans one call of the step."""

    rows: Sequence[Row]
    costs: Costs
    memory: Memory
    max_tokens: int
    widest: int  # no group ends past this
    may_share: bool = False
    recurring: tuple[int, ...] = ()  # a start whose frozen blocks are remembered between calls
    known: Sequence[Shape] = ()
    price: Callable[[Shape], float] = field(default=lambda _: 0)  # of tracing a shape

    def __post_init__(self) -> None:
        self._cheapest_shape = cache(self._find_cheapest_shape)
        self._with_start = cache(self._find_with_start)
        self._groups = cache(self._find_groups)

    def cheapest(self, rows: Rows, room: float) -> Plan:
        """The best plan for ``rows`` in ``room`` bytes. Its cost is infinite if there is none."""
        in_order = tuple(sorted(rows, key=lambda i: self.rows[i].ids))
        return self._plan(in_order, 0, room, MAX_NESTED_STARTS if self.may_share else 0)

    def together(self, rows: Rows, room: float) -> Plan:
        """``rows`` as one group, however large."""
        width = self._padded(max(self.rows[i].width for i in rows), 0)
        counted = sum(self.rows[i].counted(0) for i in rows)
        shape = self.memory.fit(self._shape(len(rows), 0, width, counted), room)
        return Plan(self.work(shape), (Group(shape, rows),)) if shape else IMPOSSIBLE

    def work(self, shape: Shape) -> float:
        costs, blocks = self.costs, 1 + self.costs.checkpoint * shape.checkpointed
        if shape.is_start and (shape.offset, shape.width) == (0, len(self.recurring)):
            blocks -= costs.frozen
        return costs.group + blocks * shape.positions + costs.head * shape.scored

    def _plan(self, rows: Rows, offset: int, room: float, starts: int) -> Plan:
        """For ``rows`` from ``offset`` on, with at most this many ``starts`` one after another."""
        plain = self._groups(rows, offset, room)
        if not starts:
            return plain
        shared, loose = self._starts(rows, offset, offset, room, starts)
        if not shared.groups:
            return plain
        return min(plain, shared + self._groups(loose, offset, room), key=_cost)

    def _starts(
        self, rows: Rows, offset: int, alike: int, room: float, starts: int
    ) -> tuple[Plan, Rows]:
        """The shared starts that pay among ``rows``, and the rows that follow none of them.

        The rows are sorted by their ids, of which the first ``alike`` are known to be the same.
        """
        plan, needed = NOTHING, alike + MIN_WIDTH + 1
        loose: Rows = ()
        for _, members in groupby(rows, lambda i: self.rows[i].needed_ids[:needed]):
            kin = tuple(members)
            common = common_length([self.rows[i].needed_ids for i in kin])
            best = IMPOSSIBLE
            if common >= needed:
                ends = self._ends(kin, offset, common)
                options = [self._with_start(kin, offset, end, room, starts) for end in ends]
                best = min(options, key=_cost, default=IMPOSSIBLE)
            if best.cost < self._groups(kin, offset, room).cost:
                plan += best
            elif common >= needed and len(kin) > 2:  # some of them may share more
                longer, others = self._starts(kin, offset, common, room, starts)
                plan, loose = plan + longer, loose + others
            else:
                loose += kin
        return plan, loose

    def _ends(self, rows: Rows, offset: int, common: int) -> list[int]:
        """Where a start for these rows might end. They have ``common`` ids in common."""
        # Its last target is one of those, and each row keeps a position of its own after it.
        last = min(common - 2, self.widest - MIN_WIDTH)
        recurs = offset == 0 and self.rows[rows[0]].starts_with(self.recurring)
        ends = [len(self.recurring)] if recurs else []
        if (len(rows) - 1) * (last - offset) > self.costs.group:
            known = [s.end for s in self.known if s.is_start and s.offset == offset]
            ends += [start_width(last - offset) + offset]
            ends += [max((end for end in known if end <= last), default=offset)]
        return [end for end in dict.fromkeys(ends) if offset + MIN_WIDTH <= end <= last]

    def _find_with_start(self, rows: Rows, offset: int, end: int, room: float, starts: int) -> Plan:
        by_position = zip(*(self.rows[i].weights[offset:end] for i in rows), strict=True)
        exact = Shape(1, offset, end - offset, sum(map(any, by_position)), is_start=True)
        # What a start holds is in the way of its followers, so it leaves room for the widest.
        width = self._padded(max(self.rows[i].width for i in rows), end)
        cost, shape = self._cheapest_shape(exact, room, Shape(1, end, width, width))
        if shape is None:
            return IMPOSSIBLE
        left = room if room == math.inf else room - self.memory.held(shape)
        rest = self._plan(rows, end, left, starts - 1)
        return Plan(cost + rest.cost, (Group(shape, rows, rest.groups),))

    def _find_groups(self, rows: Rows, offset: int, room: float) -> Plan:
        """Rows of like width together, and the widest first."""
        order = sorted(rows, key=lambda i: (-self.rows[i].width, i))
        best = {len(order): NOTHING}  # best[first] is the plan for order[first:]
        for first in reversed(range(len(order))):
            width = self.rows[order[first]].width - offset
            most = max(1, self.max_tokens // self._padded(offset + width, offset))
            best[first], counted = IMPOSSIBLE, 0
            for count, row in enumerate(order[first : first + most], start=1):
                counted += self.rows[row].counted(offset)
                cost, shape = self._cheapest_shape(Shape(count, offset, width, counted), room)
                if shape is None:
                    break
                if cost + best[first + count].cost < best[first].cost:
                    group = Group(shape, tuple(sorted(order[first : first + count])))
                    best[first] = Plan(cost, (group,)) + best[first + count]
        return best[0]

    def _find_cheapest_shape(
        self, exact: Shape, room: float, follower: Shape | None = None
    ) -> tuple[float, Shape | None]:
        """The cheapest shape that has space for ``exact``: a new one, or a known one."""
        width = exact.width if exact.is_start else self._padded(exact.end, exact.offset)
        tight = self._shape(exact.rows, exact.offset, width, exact.scored, exact.is_start)
        options = [tight, *(shape for shape in self.known if self._covers(shape, exact))]
        fitted = list(filter(None, (self.memory.fit(shape, room, follower) for shape in options)))
        # Only a row that is too long by itself is checkpointed for want of memory.
        least = min((shape.checkpointed for shape in fitted), default=0)
        allowed = least if exact.rows == 1 else self.memory.least_checkpointed
        priced = ((self.work(s) + self.price(s), s) for s in fitted if s.checkpointed == allowed)
        return min(priced, default=(math.inf, None))

    def _covers(self, shape: Shape, exact: Shape) -> bool:
        if (shape.rows, shape.offset, shape.is_start) != (exact.rows, exact.offset, exact.is_start):
            return False
        if shape.rows > 1 and shape.positions > self.max_tokens:
            return False
        last = exact.end if exact.is_start else self.widest
        return exact.end <= shape.end <= last and shape.scored >= exact.scored

    def _padded(self, end: int, offset: int) -> int:
        width = max(end - offset, MIN_WIDTH)
        return min(round_up(width, grid_step(width)), self.widest - offset)

    def _shape(
        self, rows: int, offset: int, width: int, counted: int, is_start: bool = False
    ) -> Shape:
        size = rows * width
        step = math.ceil(size / max(1, math.ceil(self.costs.head / HEAD_WASTE)))
        return Shape(rows, offset, width, min(round_up(counted, step), size), is_start)


def _cost(plan: Plan) -> float:
    return plan.cost
