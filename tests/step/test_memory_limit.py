import gc
import json
import random
import re

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from swiglu_mlx import lm_value_and_grad, patch
from tests.step.support import (
    PLENTY,
    Bigram,
    half_adapted,
)
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import VOCABULARY, uneven_batch

MIB = 2**20


@pytest.fixture
def model():
    model = half_adapted(12, hidden_size=64, intermediate_size=512, head_dim=32)
    patch(model)
    mx.eval(model.state)
    return model


def in_use():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def row(tokens):
    return mx.array([random.Random(tokens).choices(range(VOCABULARY), k=tokens)])


def test_the_peak_stays_within_each_limit_and_the_gradients_are_equal(model):
    batch = mx.random.randint(0, VOCABULARY, (3, 321))
    data = batch, mx.array([[1, 320], [1, 64], [30, 60]])
    expected = lm_value_and_grad(model)(*data)
    mx.eval(expected)
    checkpointed, global_limit = [], mx.set_memory_limit(2**40)
    for room in (60 * MIB, 21 * MIB, 14 * MIB):
        limit = in_use() + room
        step = lm_value_and_grad(model, memory_limit=limit)
        checkpointed.append(step.forecast(321).checkpointed)
        assert step.forecast(65).checkpointed == 0
        mx.reset_peak_memory()
        found = step(*data)
        mx.eval(found)
        assert mx.get_peak_memory() <= limit
        assert_close(found, expected)
        del step, found
    assert 0 == checkpointed[0] < checkpointed[1] < checkpointed[2]
    assert mx.set_memory_limit(global_limit) == 2**40


def test_a_row_that_cannot_fit_raises_and_says_what_would(model):
    step = lm_value_and_grad(model, memory_limit=in_use() + 6 * MIB)
    with pytest.raises(ValueError, match=r"row of 600 tokens .* up to \d+ tokens") as raised:
        step(row(600))
    assert step.positions_run == 0
    longest = int(re.search(r"up to (\d+)", str(raised.value))[1])
    assert step.longest_row(600, at_full_speed=True) < longest
    del raised
    assert step(row(longest))[0][1].item() == longest - 1


def test_a_limit_below_the_weights_says_so(model):
    with pytest.raises(ValueError, match=r"in use already\. No row would fit"):
        lm_value_and_grad(model, memory_limit=1000)(row(20))


def test_learning_changes_no_random_number():
    model, data = half_adapted(2, dropout=0.5), uneven_batch()
    results = []
    for limit in (None, PLENTY):
        mx.random.seed(1)
        results.append((lm_value_and_grad(model, memory_limit=limit)(*data), mx.random.uniform()))
    assert_close(*results)


def test_what_is_remembered_is_bounded_and_given_up_for_a_long_row():
    model = half_adapted(2, hidden_size=256)
    limit = in_use() + 2 * sum(p.nbytes for _, p in tree_flatten(model.parameters())) + 8 * MIB
    step, batch = lm_value_and_grad(model, memory_limit=limit), mx.random.randint(0, 96, (160, 33))
    mx.eval(batch, step(batch[:1]))
    before = in_use()
    step(batch), step(batch)
    assert step.positions_remembered > 0
    assert in_use() - before <= limit / 4
    kept = in_use() - before
    longest = step.longest_row(4000, at_full_speed=True)
    mx.reset_peak_memory()
    mx.eval(step(row(longest)))
    assert mx.get_peak_memory() <= limit
    assert in_use() - before < kept


def test_the_history_makes_another_step_draw_the_same_masks():
    model, draw = half_adapted(2, dropout=0.5), random.Random(0)
    batch = mx.random.randint(0, VOCABULARY, (3, 97))
    spans = [[[1, draw.randint(10, 96)] for _ in range(3)] for _ in range(8)]
    first, second = lm_value_and_grad(model), lm_value_and_grad(model)
    for lengths in spans[:6]:
        first(batch, lengths)
    second.history = json.loads(json.dumps(first.history))
    results = []
    for step in (first, second):
        mx.random.seed(1)
        results.append([step(batch, lengths) for lengths in spans[6:]])
    assert_close(*results, 0)


def test_a_model_with_a_short_context_can_be_measured():
    def within_context(x):
        assert x.shape[1] <= 40
        return x

    model, batch = Bigram(within_context), row(41)
    assert_close(
        lm_value_and_grad(model, memory_limit=PLENTY)(batch), lm_value_and_grad(model)(batch)
    )
