import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import llama
from mlx_lm.models.cache import RotatingKVCache
from mlx_lm.tuner.trainer import default_loss

from swiglu_mlx import lm_value_and_grad, patch
from swiglu_mlx.cli.measure import relative_error
from tests.step.support import (
    PLENTY,
    Bigram,
    assert_matches_stock,
    half_adapted,
    stock,
    stock_logprobs,
    stock_weighted,
    with_start,
)
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import VOCABULARY, build


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("make", [build, half_adapted])
def test_a_shared_start_runs_once(make, checkpoint):
    model, data = make(), with_start()
    patch(model)
    step = lm_value_and_grad(model, max_tokens=200, checkpoint=checkpoint)
    assert_matches_stock(step, model, data)
    assert step.positions_shared == 3 * 64
    assert step.positions_run <= 64 + 4 * 56
    assert_close(step.loss(*data), default_loss(model, *data))


def prompts_with_answers():
    """A system prompt, then two prompts with three answers each, and a row like no other."""
    batch = mx.random.randint(0, VOCABULARY, (7, 257))
    batch[:6, :100] = batch[0, :100]
    batch[:3, :230], batch[3:6, :200] = batch[0, :230], batch[3, :200]
    advantages = mx.array([1, -1, 0.5, 2, -1, -1, 1])[:, None]
    return batch, advantages * (mx.arange(257) >= 150)


@pytest.mark.parametrize("compile", [False, True])
def test_starts_nest_and_their_weights_add_up(compile):
    model, (batch, weights) = half_adapted(2), prompts_with_answers()
    expected = stock_weighted(model, batch, weights)
    mx.eval(expected)
    if compile:
        mx.enable_compile()
    step = lm_value_and_grad(model, memory_limit=PLENTY)
    for _ in range(2):
        assert_close(step(batch, weights=weights), expected)
    assert step.positions_shared == 2 * (5 * 96 + 2 * 128 + 2 * 96)
    logprobs = mx.where(weights != 0, stock_logprobs(model, batch), 0)
    assert_close(step.logprobs(batch, weights=weights), logprobs)


def test_a_start_spans_an_accumulation_window():
    model, (batch, _) = half_adapted(2), with_start()
    step = lm_value_and_grad(model)
    found = step.accumulate([(row[None], None) for row in batch])
    assert_close(found, stock_weighted(model, batch, mx.ones(batch.shape)))
    assert step.positions_shared == 3 * 64


def test_rows_that_are_the_same_or_a_start_of_each_other():
    model, (batch, _) = half_adapted(2), with_start(start=121)
    data = batch, mx.array([[1, 120], [1, 120], [5, 70], [90, 91]])
    assert_matches_stock(lm_value_and_grad(model), model, data)


@pytest.mark.parametrize("compile", [False, True])
def test_with_dropout_the_gradient_is_that_of_the_loss(compile):
    model, data = half_adapted(2, dropout=0.3), with_start()
    patch(model)
    if compile:
        mx.enable_compile()
    results = []
    for checkpoint in (False, True):
        mx.random.seed(1)
        results.append(lm_value_and_grad(model, checkpoint=checkpoint)(*data))
    assert_close(*results)

    step, (_, grads), weights = lm_value_and_grad(model), results[0], model.trainable_parameters()
    losses = []
    for sign in (1, -1):
        model.update(tree_map(lambda w, g, sign=sign: w + sign * 0.01 * g, weights, grads))
        mx.random.seed(1)
        losses.append(step.loss(*data)[0].item())
    slope = sum(mx.square(grad).sum().item() for _, grad in tree_flatten(grads))
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(slope, rel=0.02)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_half_precision_is_as_accurate_as_in_mlx_lm(dtype):
    model, data = half_adapted(2), with_start(spans=[(80, 120)] * 8)
    model.set_dtype(dtype)
    step = lm_value_and_grad(model)
    found, theirs = step(*data)[1], stock(model, data)[1]
    model.set_dtype(mx.float32)
    exact = stock(model, data)[1]
    assert step.positions_shared
    assert relative_error(found, exact) < 1.1 * relative_error(theirs, exact)


class Faulty(llama.Model):
    def __init__(self, args, change):
        super().__init__(args)
        self.change = change

    def __call__(self, ids, cache=None):
        return super().__call__(ids, cache and self.change(cache))


def detached(caches):
    for cache in caches:
        if cache.keys is not None:
            cache.values = mx.stop_gradient(cache.values)
    return caches


class WindowOnlyInTheCache(llama.Model):
    def make_cache(self):
        return [RotatingKVCache(80) for _ in self.layers]


class Packed(llama.Model):
    """Without a cache, attention stops where a document ends."""

    def __init__(self, args):
        super().__init__(args)
        self._end = mx.array([7])

    def __call__(self, ids, cache=None):
        if cache:
            return super().__call__(ids, cache)
        document, x = mx.cumsum(ids == self._end, axis=1), self.model.embed_tokens(ids)
        mask = (document[:, :, None] == document[:, None]) & mx.tri(ids.shape[1], dtype=mx.bool_)
        for block in self.layers:
            x = block(x, mask[:, None])
        return self.lm_head(self.model.norm(x))


@pytest.mark.filterwarnings("ignore:lm_loss holds")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda args: Faulty(args, lambda _: None), "something else with a prompt cache"),
        (lambda args: Faulty(args, detached), "gradient does not pass"),
        (WindowOnlyInTheCache, "something else with a prompt cache"),
        (Packed, "from the token ids"),
        (lambda _: Bigram(), "a trial raised"),
    ],
    ids=["ignores the cache", "stops the gradient", "window", "packed", "has no cache"],
)
def test_a_model_that_would_compute_something_else_shares_nothing(make, reason):
    model = make(build().args)
    step = lm_value_and_grad(model)
    with pytest.warns(RuntimeWarning, match=f"shared start once for each row: .*{reason}"):
        assert_matches_stock(step, model, with_start())
    assert step.positions_shared == 0
