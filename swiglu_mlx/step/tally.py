"""What a step has run, and what it has saved."""

from collections import Counter
from collections.abc import Sequence

from .planning.planner import Costs, Group, all_groups
from .planning.rows import Row


class Tally:
    """Running totals, over all calls.

    Attributes:
        positions_given: Those in the batches, padding included.
        positions_run: Those run through the blocks.
        positions_scored: Those run through the output head.
        positions_shared: Those not run, as another row had the same start.
        positions_remembered: Those of ``positions_run`` that skipped the frozen blocks.
    """

    def __init__(self) -> None:
        self.positions_given = self.positions_run = self.positions_scored = 0
        self.positions_shared = self.positions_remembered = 0
        self._work_given = 0.0
        self._work_saved: Counter[str] = Counter()

    @property
    def work_saved(self) -> dict[str, float]:
        """By cause, as fractions of the matmuls that the training batches would take whole."""
        return {cause: work / self._work_given for cause, work in self._work_saved.items()}

    def _count(
        self,
        rows: Sequence[Row],
        groups: Sequence[Group],
        remembered: int,
        costs: Costs,
        with_gradient: bool,
    ) -> None:
        ran = list(all_groups(groups))
        given = sum(len(row.weights) for row in rows)
        run = sum(group.shape.positions for group in ran)
        scored = sum(group.shape.scored for group in ran)
        shared = sum((len(group.rows) - group.shape.rows) * group.shape.width for group in ran)
        self.positions_given += given
        self.positions_run += run
        self.positions_scored += scored
        self.positions_shared += shared
        self.positions_remembered += remembered
        if with_gradient:
            whole = 1 + costs.head
            self._work_given += whole * given
            saved = {
                "padding": whole * (given - run - shared),
                "shared starts": whole * shared,
                "remembered frozen blocks": costs.frozen * remembered,
                "the head on tokens that do not count": costs.head * (run - scored),
            }
            self._work_saved.update(saved)
