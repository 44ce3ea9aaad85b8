"""Choose the plan for one call: the cheapest that the model allows, and that fits."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from .budget import Room
from .planning.history import History
from .planning.planner import NOTHING, Plan, Planner
from .planning.rows import Row
from .runner import Runner

Batch = list[Row]


class Choice(NamedTuple):
    rows: list[Row]
    plan: Plan  # with no groups if nothing fits
    remembers: bool = False
    recurring: tuple[int, ...] = ()


@dataclass
class Chooser:
    batches: list[Batch]
    runner: Runner
    history: History
    room: Room
    max_tokens: int
    with_gradient: bool

    def choose(self) -> Choice:
        if self.runner.keeps_changing:
            self._warn("does not compile or trim rows", "it changes between most calls")
            return self._untrimmed()

        rows = [row for batch in self.batches for row in batch]
        counted, width = [row for row in rows if row.width], max(len(row.weights) for row in rows)
        remembers = self.room.to_remember > 0 and self.runner.allowed.frozen_blocks > 0
        recurring = self.history.recurring_start(counted) if remembers else ()
        widest = max(width, self.history.widest)
        hopeful = replace(self._planner(rows, widest), may_share=True, recurring=recurring)

        # Trials take time, so a draft in unlimited memory first shows which ones are needed.
        draft = self._cheapest(hopeful, Room())
        if self.room == Room() and self._is_as_given(draft) and not self._needs_costly_trace(draft):
            return Choice(rows, self._with_trace_costs(hopeful, self.room))
        longest = max(range(len(rows)), key=lambda i: rows[i].width)
        if not hopeful.together((longest,), self.room.alone).groups:
            return Choice(rows, NOTHING)
        planner = self._as_allowed(hopeful, width, any(group.followers for group in draft.groups))
        if planner is None:
            return self._untrimmed()

        room = self.room if remembers else self.room._replace(to_remember=0)
        plan = self._with_trace_costs(planner, room)
        if plan.groups:
            self.history.record(counted, width)
        return Choice(rows, plan, remembers, recurring)

    def _as_allowed(self, planner: Planner, width: int, wants_to_share: bool) -> Planner | None:
        """``planner``, held to what the model allows. None if its rows may not be trimmed."""
        allowed = self.runner.allowed
        widest = width if any(allowed.refusals(planner.widest)) else planner.widest
        not_split, not_trimmed = allowed.refusals(widest)
        if not_split or not_trimmed:
            what = "runs each batch whole" if not_split else "does not trim rows"
            self._warn(what, not_split or not_trimmed)
            return None
        if wants_to_share and (reason := allowed.reason_not_to_share(widest, self.with_gradient)):
            self._warn("runs a shared start once for each row", reason)
            wants_to_share = False
        return replace(planner, widest=widest, may_share=wants_to_share)

    def _with_trace_costs(self, planner: Planner, room: Room) -> Plan:
        """The cheapest plan once tracing is paid for, and with room to remember if that is free."""
        plan = wanted = self._cheapest(planner, room)
        is_slowed = any(s.checkpointed > planner.memory.least_checkpointed for s in wanted.shapes)
        if room.to_remember and (is_slowed or not wanted.groups):
            return self._with_trace_costs(planner, room._replace(to_remember=0))
        known = self.history.shapes
        if self._needs_costly_trace(wanted):
            price = partial(known.price, planner.costs.trace)
            plan = self._cheapest(replace(planner, known=list(known.known), price=price), room)
        waste = sum(map(planner.work, plan.shapes)) - sum(map(planner.work, wanted.shapes))
        known.record(plan.shapes, wanted.shapes, waste)
        return plan

    def _needs_costly_trace(self, plan: Plan) -> bool:
        """Only a gradient is compiled."""
        prices = (self.history.shapes.price(self.runner.costs.trace, s) for s in plan.shapes)
        return self.with_gradient and any(prices)

    def _cheapest(self, planner: Planner, room: Room) -> Plan:
        counted = tuple(i for i, row in enumerate(planner.rows) if row.width)
        plan = planner.cheapest(counted, room.with_sums - room.to_remember)
        if len(self.batches) > 1 or (plan.groups and self._repays_its_sums(plan)):
            return plan
        as_one_group = planner.together(counted, room.alone - room.to_remember)
        return as_one_group if as_one_group.groups else plan

    def _repays_its_sums(self, plan: Plan) -> bool:
        """In full tuning, a sum of the groups' gradients may take more memory than groups save."""
        [batch], costs = self.batches, self.runner.costs
        if not (self.with_gradient and costs.has_large_gradients):
            return True
        in_starts = sum(shape.positions for shape in plan.shapes if shape.is_start)
        at_once = in_starts + max(shape.positions for shape in plan.shapes if not shape.is_start)
        return at_once + costs.gradient_sum <= len(batch) * len(batch[0].weights)

    def _untrimmed(self) -> Choice:
        """Each batch keeps its width. It is split only if it is too large, and the model allows."""
        rows = [Row(row.ids, row.weights, trim=False) for batch in self.batches for row in batch]
        room = self.room.alone if len(self.batches) == 1 else self.room.with_sums
        plan, end = NOTHING, 0
        for batch in self.batches:
            own, width = tuple(range(end, end + len(batch))), len(batch[0].weights)
            end += len(batch)
            if counted := tuple(i for i in own if rows[i].counted(0)):
                planner = self._planner(rows, width)
                part = planner.together(own, room)
                is_too_large = not part.groups or len(batch) * width > self.max_tokens
                if is_too_large and not self.runner.allowed.refusals(width).split:
                    part = planner.cheapest(counted, self.room.with_sums)
                if not part.groups:
                    return Choice(rows, part)
                plan += part
        return Choice(rows, plan)

    def _is_as_given(self, plan: Plan) -> bool:
        """Then no trial is needed."""
        given = [(len(batch), len(batch[0].weights)) for batch in self.batches]
        return len(given) == 1 and [(shape.rows, shape.width) for shape in plan.shapes] == given

    def _planner(self, rows: list[Row], widest: int) -> Planner:
        memory = self.runner.memory(self.with_gradient)
        return Planner(rows, self.runner.costs, memory, self.max_tokens, widest)

    def _warn(self, what: str, reason: str | None) -> None:
        kind = type(self.runner.group_pass.model)
        message = f"For {kind.__module__}.{kind.__name__}, lm_value_and_grad {what}: {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
