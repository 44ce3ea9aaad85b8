import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm.tuner.trainer import default_loss

from swiglu_mlx import lm_value_and_grad
from swiglu_mlx.cli.measure import peak_bytes
from tests.step.support import PLENTY, assert_matches_stock, half_adapted, stock, with_start
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import uneven_batch


def remembering(model, **options):
    return lm_value_and_grad(model, memory_limit=PLENTY, **options)


def test_frozen_blocks_see_a_row_once_whichever_batch_it_is_in():
    model, (batch, lengths), optimizer = half_adapted(2), uneven_batch(), optim.SGD(0.1)
    step, remembered = remembering(model), []
    for rows in map(mx.array, ([0, 1], [3, 0, 4], [4, 3, 1, 0])):
        data, before = (batch[rows], lengths[rows]), step.positions_remembered
        assert_matches_stock(step, model, data)
        optimizer.update(model, stock(model, data)[1])
        remembered.append(step.positions_remembered - before)
    assert remembered[0] == 0
    assert 20 <= remembered[1] <= 64
    assert remembered[2] >= 20 + 96 + 7 + 61
    assert step.work_saved["remembered frozen blocks"] > 0.05


def test_a_remembered_row_runs_no_frozen_block():
    model = half_adapted(2)
    model.layers[0].mlp = nn.Sequential(nn.Linear(32, 2**15), nn.Linear(2**15, 32)).freeze()
    step, batch = remembering(model), uneven_batch()[0][:1]
    mx.eval(step(batch[:, ::-1]))
    first, second = (peak_bytes(lambda: step(batch)) for _ in range(2))
    assert second < first / 4


def test_a_start_that_recurs_is_remembered_at_batch_1():
    model, (batch, lengths) = half_adapted(), with_start(300, [(310, 320)] * 4, 320)
    step = remembering(model)
    for row in range(4):
        assert_matches_stock(step, model, (batch[row][None], lengths[row][None]))
    assert step.positions_remembered == 2 * 288


def test_validation_is_remembered_apart_from_training():
    model, data = half_adapted(), uneven_batch()
    step = remembering(model)
    for _ in range(2):
        assert_matches_stock(step, model.train(), data)
        assert_close(step.loss(*data), default_loss(model.eval(), *data))
        assert_close(step.loss(*data), default_loss(model, *data))
    assert step.positions_remembered >= 4 * (20 + 96 + 7 + 61)


def in_place(model):
    model.layers[0].mlp.up_proj.weight[0] = 3.0


CHANGES = {
    "in place": in_place,
    "replaced": lambda model: model.model.embed_tokens.update(
        {"weight": -model.model.embed_tokens.weight}
    ),
    "attribute": lambda model: setattr(model.layers[0].self_attn, "scale", 2.0),
    "unfrozen": lambda model: model.layers[0].unfreeze(),
    "embedding trained": lambda model: model.model.embed_tokens.unfreeze(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_never_stale(change):
    model, data = half_adapted(2), uneven_batch()
    step = remembering(model)
    step(*data)
    CHANGES[change](model)
    assert_matches_stock(step, model, data)
    assert step.positions_remembered == 0


def test_nothing_random_is_remembered():
    model, data = half_adapted(2), uneven_batch()
    model.layers[0].mlp = nn.Sequential(model.layers[0].mlp, nn.Dropout(0.5))
    step = remembering(model)
    assert step(*data)[0][0].item() != step(*data)[0][0].item()
    assert step.positions_remembered == 0


def test_it_needs_a_limit_and_can_be_turned_off():
    model, data = half_adapted(2), uneven_batch()
    steps = lm_value_and_grad(model), remembering(model)
    steps[1].remember = False
    for step in steps:
        step(*data), step(*data)
        assert step.positions_remembered == 0
