"""Planning needs no model and no arrays."""

import itertools
import math
import random
from functools import partial

import pytest

from swiglu_mlx.step.planning.memory import Curve, Curves, Footprint, Memory
from swiglu_mlx.step.planning.planner import Costs, Planner, all_groups
from swiglu_mlx.step.planning.rows import Row
from swiglu_mlx.step.planning.shapes import KnownShapes

COSTS = Costs(group=25, trace=25, head=0.1, frozen=1 / 3, checkpoint=1 / 64)  # about an 8B model's


def linear(held, working):
    return Curve(lambda width, _: Footprint(held * width, working * width), 4, 4096)


def memory():
    made = Memory(
        16,
        16,
        False,
        Curves(linear(100, 150), linear(10, 150), linear(0, 20), linear(0, 20), float),
    )
    made.room_to_learn = math.inf
    return made


def plan_for(rows, room=math.inf, max_tokens=2048, **options):
    widest = max(len(row.weights) for row in rows)
    planner = Planner(rows, COSTS, memory(), max_tokens, widest, may_share=True, **options)
    return planner, planner.cheapest(tuple(range(len(rows))), room)


def unlike(widths, first=0, widest=4096):
    return [
        Row([i] * (widest + 1), [first <= t < width for t in range(widest)])
        for i, width in enumerate(widths)
    ]


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        ([20, 31, 19, 30], [(4, 32)]),
        ([512] * 4, [(4, 512)]),
        ([30, 1000, 20, 500], [(1, 1024), (1, 512), (2, 32)]),
        ([3000, 3000], [(1, 3008), (1, 3008)]),
    ],
)
def test_rows_of_like_width_run_together(widths, expected):
    assert [(s.rows, s.width) for s in plan_for(unlike(widths))[1].shapes] == expected


def branching_rows(draw):
    """Each row leaves an earlier one at some point, or never does."""
    widest, lines = draw.choice([1, 20, 100, 700]), []
    for i in range(draw.randint(1, 9)):
        kept = draw.choice(lines)[: draw.randint(0, widest + 1)] if lines else []
        lines.append(kept + [i] * (widest + 1 - len(kept)))
    spans = [sorted(draw.choices(range(widest), k=2)) for _ in lines]
    weights = [[first <= t <= last for t in range(widest)] for first, last in spans]
    return list(map(Row, lines, weights))


def test_any_plan_covers_each_row_once_and_shares_only_what_is_the_same():
    draw, known, starts = random.Random(0), KnownShapes(), 0
    for _ in range(200):
        rows, most = branching_rows(draw), draw.choice([1, 256, 2048])
        price = partial(known.price, 400)
        planner, plan = plan_for(rows, max_tokens=most, known=list(known.known), price=price)
        known.record(plan.shapes, plan.shapes, 0)
        reached = [0] * len(rows)
        for shape, members, followers in all_groups(plan.groups):
            assert [reached[i] for i in members] == [shape.offset] * len(members)
            assert shape.end <= planner.widest
            assert shape.rows == 1 or shape.positions <= most
            spans = [rows[i].weights[shape.offset : shape.end] for i in members]
            if followers:
                starts += 1
                assert len({rows[i].ids[: shape.end + 1] for i in members}) == 1
                spans = [map(any, zip(*spans, strict=True))]
            assert sum(itertools.chain(*spans)) <= shape.scored <= shape.positions
            for i in members:
                reached[i] = shape.end
        assert all(end >= row.width for end, row in zip(reached, rows, strict=True))
    assert starts > 50


def test_the_head_spends_little_on_tokens_that_do_not_count():
    [shape] = plan_for(unlike([1024], first=1016))[1].shapes
    assert COSTS.head * (shape.scored - 8) < 0.05 * shape.positions


def test_on_chat_like_lengths_the_shapes_settle_and_pad_little():
    draw, known = random.Random(0), KnownShapes()
    counts, ours, theirs, their_shapes = [], 0, 0, set()
    for _ in range(300):
        widths = [min(2048, 1 + int(draw.lognormvariate(math.log(400), 0.5))) for _ in range(4)]
        rows = unlike(widths, widest=2048)
        planner, wanted = plan_for(rows)
        price = partial(known.price, COSTS.trace)
        _, plan = plan_for(rows, known=list(known.known), price=price)
        waste = sum(map(planner.work, plan.shapes)) - wanted.cost
        known.record(plan.shapes, wanted.shapes, waste)
        counts.append(len(known.known))
        ours += sum(shape.positions for shape in plan.shapes)
        theirs += sum(32 * math.ceil(width / 32) for width in widths)  # at batch 1
        their_shapes.add(math.ceil(max(widths) / 32))
    assert counts[-1] <= 2 * len(their_shapes)
    assert counts[-1] - counts[200] <= 5
    assert ours <= 1.01 * theirs


def test_only_long_rows_are_checkpointed_and_only_as_far_as_they_need():
    planner, plan = plan_for(unlike([2000, 300, 300, 300]), room=1e6)
    [long, *short] = plan.shapes
    assert 0 < long.checkpointed < 16
    assert planner.memory.peak(long._replace(checkpointed=long.checkpointed - 1)) > 1e6
    assert [(shape.rows, shape.checkpointed) for shape in short] == [(1, 0)] * 3
    assert all(planner.memory.peak(shape) <= 1e6 for shape in plan.shapes)
    assert not plan_for(unlike([4000]), room=1e6)[1].groups
