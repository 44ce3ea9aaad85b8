import random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from swiglu_mlx import SwiGLU, lm_value_and_grad
from tests.step.support import (
    Bigram,
    assert_matches_stock,
    stock,
)
from tests.support import architectures
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import adapted, build, uneven_batch


def limited_expert(x):
    """Only so many tokens of a batch may take the same expert."""
    expert = mx.stop_gradient(x).argmax(-1).flatten()
    place = ((expert[:, None] == expert) * mx.tri(len(expert))).sum(-1)
    return x + x * (place <= len(expert) // 4).reshape(*x.shape[:-1], 1)


@pytest.mark.parametrize(
    ("mix", "reason"),
    [
        (lambda x: x + mx.softmax(x @ x.swapaxes(1, 2), axis=-1) @ x, "later tokens"),
        (lambda x: x + 0.01 * mx.roll(x, -1, axis=1), "later tokens"),
        (lambda x: x - x.mean(axis=0), "other rows"),
        (limited_expert, "other rows"),
        (nn.BatchNorm(8), "its own state"),
    ],
    ids=["bidirectional", "looks one ahead", "batch mean", "capacity", "batch norm"],
)
def test_a_model_that_mixes_tokens_runs_whole(mix, reason):
    model = Bigram(mix)
    step = lm_value_and_grad(model, max_tokens=96)
    with pytest.warns(RuntimeWarning, match=f"runs each batch whole: .*{reason}"):
        assert_matches_stock(step, model, uneven_batch(), 1e-4)
    assert step.positions_run == step.positions_given


class CallCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self._calls = mx.array(0)

    def __call__(self, x):
        self._calls += 1
        return x


def test_a_model_updates_its_own_state_once_a_step(compiling):
    model = Bigram(CallCounter())
    step = lm_value_and_grad(model)
    with pytest.warns(RuntimeWarning, match="runs each batch whole"):
        step(*uneven_batch()), step(*uneven_batch())
    assert model.mix._calls.item() == 2


class TwoTables(nn.Module):
    """Picks one of its arrays by the length, as LongRoPE does."""

    def __init__(self):
        super().__init__()
        self._short, self._long = mx.ones(8), mx.full(8, 2.0)

    def __call__(self, x):
        return x * (self._long if x.shape[1] > 64 else self._short)


@pytest.mark.parametrize(
    "make",
    [
        lambda: build(max_position_embeddings=64, rope_scaling={"type": "dynamic", "factor": 8.0}),
        lambda: Bigram(TwoTables()),
        lambda: Bigram(lambda x: x / x.shape[1]),
    ],
    ids=["dynamic NTK", "two tables", "scaled by length"],
)
def test_a_model_that_depends_on_the_length_is_split_but_not_trimmed(make):
    model = make()
    step = lm_value_and_grad(model, max_tokens=96)
    with pytest.warns(RuntimeWarning, match="does not trim rows: .* depends on their length"):
        assert_matches_stock(step, model, uneven_batch())
    assert step.positions_run == 4 * 96


def test_dynamic_scaling_is_trimmed_below_the_length_where_it_starts():
    model = build(rope_scaling={"type": "dynamic", "factor": 8.0})
    step = lm_value_and_grad(model)
    assert_matches_stock(step, model, uneven_batch())
    assert step.positions_run < 4 * 96


@pytest.mark.filterwarnings("ignore:lm_loss holds")
def test_a_model_of_swiglu_layers_is_trimmed():
    step = lm_value_and_grad(Bigram(SwiGLU(8, 64)))
    step.loss(mx.zeros((2, 2049), mx.int32), [[1, 2048], [1, 9]])
    assert step.positions_run == 2048 + 16


def test_dropout_in_experts_is_not_taken_for_mixing():
    model = adapted(architectures.build("qwen3_moe", num_experts_per_tok=3), dropout=0.5)
    step = lm_value_and_grad(model)
    step.loss(*uneven_batch())
    assert step.positions_run < 4 * 96


def neftune(x):
    return x + 5 / (x.shape[1] * x.shape[2]) ** 0.5 * mx.random.uniform(-1, 1, x.shape)


class InTraining(nn.Module):
    def __call__(self, x):
        return neftune(x) if self.training else x


def capacity_in_each_row(x):
    expert = mx.stop_gradient(x).argmax(-1)
    place = ((expert[..., None] == expert[:, None]) * mx.tri(x.shape[1], dtype=mx.int32)).sum(-1)
    return x + x * (place <= x.shape[1] // 8)[..., None]


def capacity_that_no_trial_fills(x):
    chosen = mx.stop_gradient(x).argmax(-1).reshape(-1, 1) == mx.arange(8)
    place = (mx.cumsum(chosen.astype(x.dtype), axis=0) * chosen).sum(-1)
    return x + x * (place <= 65).reshape(*x.shape[:-1], 1)


@pytest.mark.parametrize("mix", [capacity_in_each_row, capacity_that_no_trial_fills])
def test_experts_with_any_capacity_run_whole(mix):
    model, (batch, lengths) = Bigram(mix), uneven_batch()
    with pytest.warns(RuntimeWarning, match="runs each batch whole: it limits how many"):
        assert_matches_stock(lm_value_and_grad(model), model, (batch % 2, lengths))


def needs_whole_chunks(x):
    return x.reshape(len(x), -1, 32, 8).cumsum(2).reshape(x.shape)


@pytest.mark.parametrize(
    "mix",
    [
        InTraining(),
        needs_whole_chunks,
        lambda x: x * (mx.arange(x.shape[1])[::-1, None] % 3),
        lambda x: x + x * (mx.array(x.shape[1]) > 64),
    ],
    ids=["NEFTune", "chunks", "counts from the end", "integer limit"],
)
def test_rows_keep_their_width_if_it_matters(mix):
    model, (batch, _) = Bigram(mix), uneven_batch()
    data = batch[:1], mx.array([[3, 20]])
    mx.random.seed(1)
    with pytest.warns(RuntimeWarning, match="does not trim rows"):
        found = lm_value_and_grad(model)(*data)
    mx.random.seed(1)
    assert_close(found, stock(model, data))


def test_mixing_that_only_long_rows_have_is_found():
    model = Bigram(lambda x: x + mx.roll(x, 1, axis=0) if x.shape[1] > 64 else x)
    with pytest.warns(RuntimeWarning, match="runs each batch whole"):
        assert_matches_stock(lm_value_and_grad(model), model, uneven_batch())


def test_each_wider_batch_is_checked():
    model = build(max_position_embeddings=64, rope_scaling={"type": "dynamic", "factor": 8.0})
    step, (batch, lengths) = lm_value_and_grad(model), uneven_batch()
    short = batch[:, :65], mx.minimum(lengths, 64)
    assert_matches_stock(step, model, short)
    with pytest.warns(RuntimeWarning, match="does not trim rows"):
        assert_matches_stock(step, model, (batch, lengths))
    assert_matches_stock(step, model, short)


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = mx.full(8, gate)

    def __call__(self, x):
        return x + mx.where(self.gate < -0.5, 0, self.gate) * mx.roll(x, 1, axis=0)


def test_a_path_whose_weights_start_at_zero_is_tried():
    model = Bigram(Gated(0.0))
    with pytest.warns(RuntimeWarning, match="runs each batch whole"):
        assert_matches_stock(lm_value_and_grad(model), model, uneven_batch())


def test_the_trials_run_again_as_the_weights_move():
    model, data = Bigram(Gated(-1.0)), uneven_batch()
    step = lm_value_and_grad(model)
    for _ in range(8):
        step(*data)
    model.mix.gate = mx.ones(8)
    with pytest.warns(RuntimeWarning, match="runs each batch whole"):
        assert_matches_stock(step, model, data)


@pytest.mark.parametrize("source", ["python", "numpy"])
def test_draws_on_the_host_are_neither_frozen_nor_used_up(source, compiling):
    generator = np.random.default_rng()
    draw = {"python": random.random, "numpy": generator.random}[source]
    model, data = Bigram(lambda x: x * (1 + (draw() < 0.5))), uneven_batch()

    def losses(step):
        random.seed(1)
        generator.bit_generator.state = np.random.default_rng(1).bit_generator.state
        return [step(*data)[0][0] for _ in range(5)]

    with pytest.warns(RuntimeWarning, match="random numbers of Python or NumPy"):
        found = losses(lm_value_and_grad(model))
    assert_close(found, losses(lambda *data: stock(model, data)))
