import itertools
import random

import pytest

from swiglu_mlx.step.groups import GROUP_COST, Row, group_rows, round_width


def shapes(widths, batch_width=2048, max_tokens=2048):
    rows = [Row(width, width) for width in widths]
    return [group.shape for group in group_rows(rows, batch_width, max_tokens)]


def random_batches(count, most_rows=9):
    draw = random.Random(0)
    for _ in range(count):
        batch_width = draw.choice([1, 31, 100, 640, 2047, 5000])
        widths = [draw.randint(1, batch_width) for _ in range(draw.randint(1, most_rows))]
        rows = [Row(width, draw.choice([0, 1, width // 2, width])) for width in widths]
        yield rows, batch_width, draw.choice([1, 256, 2048])


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        ([20, 31, 9, 30], [(4, 32)]),
        ([64, 30, 60, 50], [(4, 64)]),
        ([512] * 4, [(4, 512)]),
        ([512] * 6, [(3, 512), (3, 512)]),
        ([30, 1000, 20, 500], [(1, 1024), (1, 512), (2, 32)]),
        ([2048] * 2, [(1, 2048), (1, 2048)]),
    ],
)
def test_rows_are_split_only_where_it_pays_or_they_must_be(widths, expected):
    assert shapes(widths) == expected


def test_no_row_is_padded_past_the_batch_and_a_long_one_goes_alone():
    assert shapes([2047, 2040], batch_width=2047, max_tokens=100) == [(1, 2047), (1, 2047)]


def test_twenty_widths_cover_2048_tokens():
    assert len({round_width(width) for width in range(1, 2049)}) == 20
    assert all(0 <= round_width(width) - width < max(32, width / 4) for width in range(1, 9000))


def test_groups_cover_what_counts_within_their_limits():
    for rows, batch_width, max_tokens in random_batches(500):
        groups = group_rows(rows, batch_width, max_tokens)
        taken = sorted(i for group in groups for i in group.rows)
        assert taken == [i for i, row in enumerate(rows) if row.counted]
        for group in groups:
            size = len(group.rows) * group.width
            assert max(rows[i].width for i in group.rows) <= group.width <= batch_width
            assert sum(rows[i].counted for i in group.rows) <= group.scored <= size
            assert size <= max_tokens or len(group.rows) == 1


def test_no_way_to_share_out_the_rows_costs_less():
    for rows, batch_width, max_tokens in random_batches(60, most_rows=4):
        widths = [min(round_width(row.width), batch_width) for row in rows if row.counted]
        costs = []
        for labels in itertools.product(range(len(widths)), repeat=len(widths)):
            parts = [
                [w for w, at in zip(widths, labels, strict=True) if at == n] for n in {*labels}
            ]
            if all(len(part) == 1 or len(part) * max(part) <= max_tokens for part in parts):
                costs.append(sum(len(part) * max(part) + GROUP_COST for part in parts))
        groups = group_rows(rows, batch_width, max_tokens)
        assert sum(len(group.rows) * group.width + GROUP_COST for group in groups) == min(costs)
