"""What the calls so far mean for the next plan."""

from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import Any

from .rows import Row, common_length
from .shapes import KnownShapes, start_width

RECENT_ROWS = 8


class History:
    def __init__(
        self, shapes: Iterable[list] = (), widest: int = 0, recent: Iterable[list[int]] = ()
    ) -> None:
        self.shapes = KnownShapes(*shapes)
        self.widest = widest  # rows are padded no further than the model has been asked to go
        self._recent = [tuple(ids) for ids in recent]

    def recurring_start(self, rows: Sequence[Row]) -> tuple[int, ...]:
        """The ids that these rows usually share with those of earlier calls."""
        ids = rows[0].needed_ids
        given = {row.needed_ids for row in rows}
        lengths = [common_length([ids, other]) for other in self._recent if other not in given]
        return ids[: start_width(max(0, median_low(lengths or [0]) - 2))]

    def record(self, rows: Sequence[Row], width: int) -> None:
        """One row stands for each call, whose rows may share a prompt that never returns."""
        self.widest = max(self.widest, width)
        self._recent = list(dict.fromkeys([*self._recent, rows[0].needed_ids]))[-RECENT_ROWS:]

    def as_json(self) -> dict[str, Any]:
        """The arguments that make a copy of this."""
        recent = list(map(list, self._recent))
        return {"shapes": self.shapes.as_lists(), "widest": self.widest, "recent": recent}
