import gc
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from swiglu_mlx import lm_value_and_grad, patch, unpatch
from swiglu_mlx.cli.measure import relative_error
from swiglu_mlx.step.running import compiled
from swiglu_mlx.transforms.switches import differentiating
from swiglu_mlx.transforms.trees import outline
from tests.step.support import (
    Bigram,
    assert_matches_stock,
    stock,
)
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import adapted, build, uneven_batch


@pytest.fixture
def traces(compiling, monkeypatch):
    """The shape of each batch that a Bigram is given while a gradient is being compiled."""
    shapes, call = [], Bigram.__call__

    def listed(model, ids):
        if differentiating.is_on():
            try:
                mx.eval(ids)
            except ValueError:
                shapes.append(ids.shape)
        return call(model, ids)

    monkeypatch.setattr(Bigram, "__call__", listed)
    return shapes


def test_a_shape_is_traced_once_and_sees_updated_weights(traces):
    model, data, optimizer = Bigram(), uneven_batch(), optim.SGD(1.0)
    step = lm_value_and_grad(model, max_tokens=96)
    for _ in range(3):
        assert_matches_stock(step, model, data)
        optimizer.update(model, stock(model, data)[1])
    assert traces == [(1, 96), (1, 64), (2, 24)]


def test_validating_between_steps_drops_no_trace(traces):
    model, (batch, _) = Bigram(), uneven_batch()
    step = lm_value_and_grad(model)
    step(batch)
    model.eval()
    step.loss(batch)
    model.train()
    traces.clear()
    step(batch)
    assert not traces


CHANGES = {
    "freeze": lambda model: model.head.freeze(keys="bias"),
    "unfreeze": lambda model: model.embed.unfreeze(),
    "one module's mode": lambda model: model.mix.train(),
    "attribute": lambda model: setattr(model, "gain", 3.0),
    "frozen weight": lambda model: model.embed.update({"weight": 2 * model.embed.weight}),
    "module": lambda model: setattr(model, "mix", nn.Linear(8, 8)),
}


class DoublesInTraining(nn.Module):
    def __call__(self, x):
        return 2 * x if self.training else x


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_the_model_is_seen(change, traces):
    model, data = Bigram(DoublesInTraining().eval()), (uneven_batch()[0], mx.array([[1, 96]] * 5))
    model.embed.freeze()
    step = lm_value_and_grad(model)
    step(*data)
    CHANGES[change](model)
    assert_matches_stock(step, model, data)


def test_patching_adapting_and_configs_change_the_outline_and_running_does_not():
    model = build()
    changes = [
        adapted,
        patch,
        lambda model: patch(model, recompute=True),
        unpatch,
        lambda model: model.set_dtype(mx.float16),
        lambda model: setattr(model.args, "rope_theta", 5.0),
    ]
    for change in changes:
        before = outline(model)
        change(model)
        after = outline(model)
        assert after != before
        lm_value_and_grad(model, checkpoint=True)(uneven_batch()[0][:2, :9])
        assert outline(model) == after


def test_dropout_differs_between_groups_and_steps_and_follows_the_seed(traces):
    model = Bigram(nn.Dropout(0.5))
    row = mx.arange(17)[None]
    step = lm_value_and_grad(model, max_tokens=1)

    def share_dropped(batch):
        return (step(batch)[1]["embed"]["weight"][:16] == 0).mean().item()

    assert share_dropped(row) == pytest.approx(1 / 2, abs=0.12)
    assert share_dropped(mx.repeat(row, 2, axis=0)) == pytest.approx(1 / 4, abs=0.12)
    mx.random.seed(1)
    first, second = step(row), step(row)
    assert relative_error(first[1], second[1]) > 0.1
    mx.random.seed(1)
    assert_close(first, stock(model, (row, mx.array([[1, 16]]))))
    assert traces == [(1, 16)]


def test_memory_is_flat_over_more_shapes_than_are_kept(traces, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_SHAPES", 4)
    # Each trace keeps this constant alive.
    model = Bigram(lambda x: x + mx.array(np.zeros(2**18, np.float32))[:8])
    step, batch = lm_value_and_grad(model), uneven_batch()[0]
    memory = []
    for widths in (range(2, 8), range(8, 32)):
        for width in widths:
            mx.eval(step(batch[:, : width + 1]))
        gc.collect()
        mx.synchronize()
        memory.append(mx.get_active_memory())
    assert len(traces) == 30
    assert memory[1] - memory[0] < 2**20


def test_a_model_that_reads_values_runs_uncompiled(traces):
    model = Bigram(lambda x: x if mx.isfinite(x).all() else 0 * x)
    step = lm_value_and_grad(model, max_tokens=96)
    with pytest.warns(RuntimeWarning, match="does not trim rows: it cannot be traced"):
        assert_matches_stock(step, model, uneven_batch())


@pytest.mark.parametrize("error", [ValueError, KeyError, KeyboardInterrupt])
def test_an_error_while_tracing_leaves_the_model_and_the_step_usable(error, traces):
    failing = [True]

    def mix(x):
        if failing[0]:
            raise error("from the model")
        return x

    model, data = Bigram(mix), (uneven_batch()[0], mx.array([[1, 96]] * 5))
    step = lm_value_and_grad(model)
    with pytest.raises(error, match="from the model"):
        step(*data)
    failing[0] = False
    mx.eval(model.state, mx.random.uniform())
    traces.clear()
    assert_matches_stock(step, model, data)
    assert_matches_stock(step, model, data)
    assert len(traces) == 1


@pytest.mark.parametrize("traced", ["batch", "model"])
def test_inside_compile_it_says_why_it_cannot_run(traced, traces):
    model, data = Bigram(), uneven_batch()
    step = lm_value_and_grad(model)
    outer = {
        "batch": lambda: mx.compile(lambda *data: step(*data))(*data),
        "model": mx.compile(lambda: step(*data), inputs=model.state),
    }
    with pytest.raises(ValueError, match=r"cannot run inside mx\.compile.*reads the lengths"):
        outer[traced]()


def test_a_change_inside_a_config_is_seen(compiling):
    args = SimpleNamespace(rope_parameters={"factor": 1.0})
    model = Bigram(lambda x: x * args.rope_parameters["factor"])
    model.args = args
    step, data = lm_value_and_grad(model), (uneven_batch()[0], mx.array([[1, 96]] * 5))
    step(*data)
    args.rope_parameters["factor"] = 3.0
    assert_matches_stock(step, model, data)


def test_a_model_that_changes_at_each_call_stops_being_traced(traces):
    model, data = Bigram(), uneven_batch()
    step = lm_value_and_grad(model)
    for model.global_step in (1, 2, 3):
        step(*data)
    traces.clear()
    for model.global_step in (4, 5):
        with pytest.warns(RuntimeWarning, match="changes between most calls"):
            assert_matches_stock(step, model, data)
    assert not traces
    assert_matches_stock(step, model, data)
    assert traces
