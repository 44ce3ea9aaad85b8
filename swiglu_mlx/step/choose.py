"""Choose the plan for one call: the cheapest that the model allows, and that fits."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from .allowed import Refusals
from .history import History
from .plan import NOTHING, Group, Plan, Planner, all_groups
from .rows import Row
from .runner import Runner

Batch = list[Row]


class Choice(NamedTuple):
    rows: list[Row]
    plan: Plan
    remembers: bool = False
    recurring: tuple[int, ...] = ()


@dataclass
class Chooser:
    runner: Runner
    history: History
    max_tokens: int
    with_gradient: bool
    room_to_remember: float  # in bytes, or 0 if nothing is to be remembered
    room: float  # in bytes, for one group and its gradients
    room_with_sums: float  # what is left of it if the gradients of several groups are added up

    def choose(self, batches: list[Batch]) -> Choice:
        rows = [row for batch in batches for row in batch]
        counted = [row for row in rows if row.width]
        width = max(len(row.weights) for row in rows)
        if self.runner.is_restless:
            self._warn("does not compile or trim rows", "it changes between most calls")
            return self._untrimmed(batches, may_split=None)

        allowed = self.runner.allowed
        remembers = self.room_to_remember > 0 and allowed.frozen_blocks > 0
        recurring = self.history.recurring_start(counted) if remembers else ()
        planner = self._planner(rows, max(width, self.history.widest), True, recurring)
        draft = self._cheapest(planner, len(batches), spare=-math.inf)  # in unlimited memory
        if _is_whole(draft, rows) and not remembers and self.room == math.inf:
            return Choice(rows, self._settled(replace(planner, widest=width), len(batches)))

        refusals = allowed.refusals(planner.widest)
        if any(refusals) and width < planner.widest:
            planner, refusals = replace(planner, widest=width), allowed.refusals(width)
        if any(refusals):
            return self._refused(batches, refusals)
        has_start = any(group.followers for group in draft.groups)
        reason = has_start and allowed.reason_not_to_share(planner.widest, self.with_gradient)
        if reason:
            self._warn("runs a shared start once for each row", reason)
        planner = replace(planner, may_share=has_start and not reason)
        plan = self._settled(planner, len(batches), self.room_to_remember if remembers else 0)
        if plan.groups:
            self.history.widest = max(self.history.widest, width)
            self.history.record(counted)
        return Choice(rows, plan, remembers, recurring)

    def _settled(self, planner: Planner, batches: int, spare: float = 0) -> Plan:
        """The cheapest plan once a trace has its price. Only a gradient is compiled.

        It leaves ``spare`` bytes unused, unless it would then have to checkpoint or fail.
        """
        wanted = self._cheapest(planner, batches, spare)
        is_slowed = any(s.checkpointed > planner.memory.least_checkpointed for s in _shapes(wanted))
        if spare and (is_slowed or not wanted.groups):
            return self._settled(planner, batches)
        if not self.with_gradient:
            return wanted
        shapes, plan = self.history.shapes, wanted
        price = partial(shapes.price, planner.costs.trace)
        if any(map(price, _shapes(wanted))):
            priced = replace(planner, known=list(shapes.known), price=price)
            plan = self._cheapest(priced, batches, spare)
        waste = sum(map(planner.work, _shapes(plan))) - sum(map(planner.work, _shapes(wanted)))
        shapes.record(_shapes(plan), _shapes(wanted), waste)
        return plan

    def _cheapest(self, planner: Planner, batches: int, spare: float) -> Plan:
        room, room_with_sums = self.room - spare, self.room_with_sums - spare
        counted = tuple(i for i, row in enumerate(planner.rows) if row.counted(0))
        positions = len(counted) * max(planner.rows[i].width for i in counted)
        # A second group needs sums of the gradients, which in full tuning few batches repay.
        sums = planner.costs.sums if self.with_gradient and batches == 1 else 0
        if positions > sums + min(sums, self.max_tokens):
            plan = planner.cheapest(counted, room_with_sums)
            return plan if plan.groups or batches > 1 else planner.together(counted, room)
        plan = planner.together(counted, room)
        return plan if plan.groups else planner.cheapest(counted, room_with_sums)

    def _refused(self, batches: list[Batch], refusals: Refusals) -> Choice:
        if refusals.split:
            self._warn("runs each batch whole", refusals.split)
        else:
            self._warn("does not trim rows", refusals.trim)
        return self._untrimmed(batches, may_split=not refusals.split)

    def _untrimmed(self, batches: list[Batch], may_split: bool | None) -> Choice:
        """Each batch at its own width. ``may_split=None`` finds out, but only for a large batch."""
        rows = [Row(row.ids, row.weights, trim=False) for batch in batches for row in batch]
        plan, first = NOTHING, 0
        room = self.room if len(batches) == 1 else self.room_with_sums
        for batch in batches:
            own, width = tuple(range(first, first + len(batch))), len(batch[0].weights)
            first += len(batch)
            if not any(row.width for row in batch):
                continue
            planner = self._planner(rows, width)
            part = planner.together(own, room)
            is_large = not part.groups or len(batch) * width > self.max_tokens
            if may_split is None and is_large:
                may_split = not self.runner.allowed.refusals(width).split
            if may_split:
                counted = tuple(i for i in own if rows[i].counted(0))
                part = planner.cheapest(counted, self.room_with_sums)
            if not part.groups:
                return Choice(rows, part)
            plan += part
        return Choice(rows, plan)

    def _planner(
        self, rows: list[Row], widest: int, may_share: bool = False, recurring: tuple = ()
    ) -> Planner:
        costs, memory = self.runner.costs, self.runner.memory(self.with_gradient)
        return Planner(rows, costs, memory, self.max_tokens, widest, may_share, recurring)

    def _warn(self, what: str, reason: str | None) -> None:
        kind = type(self.runner.groups.model)
        message = f"For {kind.__module__}.{kind.__name__}, lm_value_and_grad {what}: {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _shapes(plan: Plan) -> list:
    return [group.shape for group in all_groups(plan.groups)]


def _is_whole(plan: Plan, rows: Sequence[Row]) -> bool:
    group: Group = plan.groups[0]
    widths = {len(row.weights) for row in rows}
    return not group.followers and len(group.rows) == len(rows) and widths == {group.shape.width}
