"""Cut a batch into groups of rows of like length, in few enough shapes to compile each."""

from collections.abc import Sequence
from typing import NamedTuple

# What it costs to run one more group, in positions: every weight is read again.
GROUP_COST = 64
# Widths are multiples of this, as mlx-lm's are, and of more in long rows.
WIDTH_STEP = 32
WIDTHS_PER_DOUBLING = 4
# The head runs on a whole number of these parts of a group.
HEAD_PARTS = 3


class Row(NamedTuple):
    width: int  # how many inputs its last counted target needs
    counted: int  # how many of its targets count


class Group(NamedTuple):
    rows: list[int]  # indices into the batch
    width: int
    scored: int  # how many positions go through the head: the counted ones, and some padding

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.width


def group_rows(
    rows: Sequence[Row], batch_width: int, max_tokens: int, group_cost: int = GROUP_COST
) -> list[Group]:
    """The cheapest groups of at most ``max_tokens`` positions, or of one row. Widest first.

    Rows in which nothing counts are left out, and no group is wider than ``batch_width``.
    """
    order = sorted((i for i, row in enumerate(rows) if row.counted), key=lambda i: -rows[i].width)
    widths = [min(round_width(rows[i].width), batch_width) for i in order]

    # best[start] is for order[start:]: the least cost, its largest group, and where its first ends.
    best = {len(order): (0, 0, 0)}
    for start in reversed(range(len(order))):
        most_rows = min(max(1, max_tokens // widths[start]), len(order) - start)
        choices = []
        for end in range(start + 1, start + most_rows + 1):
            size = (end - start) * widths[start]
            cost, largest, _ = best[end]
            choices.append((cost + size + group_cost, max(largest, size), end))
        best[start] = min(choices)

    groups, start = [], 0
    while start < len(order):
        end = best[start][-1]
        groups.append(group_of(rows, sorted(order[start:end]), widths[start]))
        start = end
    return groups


def group_of(rows: Sequence[Row], chosen: list[int], width: int) -> Group:
    size = len(chosen) * width
    counted = sum(rows[i].counted for i in chosen)
    part = _divide_up(size, HEAD_PARTS)
    return Group(chosen, width, min(_round_up(max(counted, 1), part), size))


def round_width(width: int) -> int:
    """Up to a multiple of 32, or of 64 past 256, of 128 past 512, and so on."""
    power_below = 1 << ((width - 1).bit_length() - 1) if width > 1 else 1
    return _round_up(width, max(WIDTH_STEP, power_below // WIDTHS_PER_DOUBLING))


def _round_up(number: int, step: int) -> int:
    return _divide_up(number, step) * step


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
