import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import default_loss

from swiglu_mlx.cli.measure import peak_bytes, relative_error
from swiglu_mlx.lm import logprobs, loss
from swiglu_mlx.lm.loss import lm_loss
from tests.support.compare import assert_close
from tests.support.tiny_models import VOCABULARY, adapted, batch, build

pytestmark = pytest.mark.filterwarnings("error:lm_loss")  # a fallback would prove nothing


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_TILE_TOKENS", 8)
    monkeypatch.setattr(logprobs, "GPU_TILE_TOKENS", 8)
    logprobs.warn_once.cache_clear()


def step(model, fn, data):
    return nn.value_and_grad(model, fn)(model, *data)


def assert_matches_stock(model, tolerance=2e-5):
    data = batch(length=23)  # two tiles even with a trained head, and a shorter last one
    steps = (step(model, fn, data) for fn in (lm_loss, default_loss))
    assert_close(*steps, tolerance, allow_zeros=True)  # Custom has parts that a head may not use


class Trunk(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 8)
        self.layers = [nn.Linear(8, 8)]

    def __call__(self, ids):
        return self.layers[0](self.embedding(ids))


class Custom(nn.Module):
    """A model whose logits are ``finish(self, hidden, ids)``."""

    def __init__(self, finish=lambda self, h, _: self.head(h), vocabulary=VOCABULARY):
        super().__init__()
        self.trunk, self.head = Trunk(vocabulary), nn.Linear(8, vocabulary)
        self.gain, self.norm, self.dropout = mx.array(1.5), nn.LayerNorm(8), nn.Dropout()
        self.finish = finish

    @property
    def layers(self):
        return self.trunk.layers

    def __call__(self, ids):
        return self.finish(self, self.trunk(ids), ids)


FAMILIES = {
    "untied": lambda: build(),
    "tied": lambda: build(tie_word_embeddings=True),
    "soft cap": lambda: build("gemma2", final_logit_softcapping=0.5),
    "multiplier": lambda: build("cohere", logit_scale=3.0),
    "nested": lambda: build("qwen2_vl", text_config=vars(build("qwen2").args)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_stock(family):
    assert_matches_stock(FAMILIES[family]())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
@pytest.mark.parametrize("keys", [["mlp.up_proj"], ["lm_head", "model.embed_tokens"]])
def test_frozen_adapted_and_quantized_heads_match_stock(tied, mode, keys):
    model = build(tie_word_embeddings=tied)
    if mode:
        nn.quantize(model, 32, 4, mode=mode)
    assert_matches_stock(adapted(model, keys=keys), 0.02 if mode == "mxfp4" else 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.bfloat16, 0.03), (mx.float16, 0.004)])
def test_half_precision_matches_stock(dtype, tolerance):
    model = Custom()
    model.set_dtype(dtype)
    assert_matches_stock(model, tolerance)


def test_a_head_may_normalize_scale_and_write_in_place():
    def finish(self, hidden, _):
        hidden *= 2
        return self.gain * self.head(self.norm(hidden))

    assert_matches_stock(Custom(finish))


def test_eval_mode_matches_stock_and_is_differentiable():
    assert_matches_stock(build().eval())


def test_a_scaled_loss_scales_the_gradients():
    model, data = Custom(), batch()
    scaled = [lambda *args, fn=fn: fn(*args)[0] ** 2 for fn in (lm_loss, default_loss)]
    assert_close(*(step(model, fn, data) for fn in scaled), allow_zeros=True)


def test_compiled_steps_follow_the_weights_and_the_batch():
    model = Custom()
    compiled = mx.compile(lambda data: step(model, lm_loss, data), model.state, model.state)
    for _ in range(2):
        model.head.weight = 2 * model.head.weight
        data = batch()
        assert_close(compiled(data), step(model, default_loss, data), allow_zeros=True)


@pytest.mark.parametrize("training", [True, False])
def test_the_logits_are_never_all_alive(training):
    model = Custom(vocabulary=4096).train(training)
    data = batch(4, 256, 4096)
    mx.eval(model.state, data)
    logits = 4 * 256 * 4096 * 4
    assert peak_bytes(lambda: step(model, default_loss, data)) > 2 * logits
    assert peak_bytes(lambda: step(model, lm_loss, data)) < logits / 2


def test_tiles_see_only_the_weights_of_the_head(monkeypatch):
    seen, weighted_sum = [], loss.weighted_sum

    def spy(fn, shared, *tokens, **options):
        seen.extend(path for path, _ in tree_flatten(shared.parameters()))
        return weighted_sum(fn, shared, *tokens, **options)

    monkeypatch.setattr(loss, "weighted_sum", spy)
    lm_loss(build(), *batch(length=23))
    assert seen == ["lm_head.weight"]


def test_dropout_in_the_head_gets_the_gradient_of_its_own_masks():
    model, data = adapted(build(), dropout=0.5, keys=["lm_head"]), batch()
    weight, direction = model.lm_head.lora_b, mx.random.normal(model.lm_head.lora_b.shape)

    def at(distance, seed=1):
        mx.random.seed(seed)
        model.lm_head.lora_b = weight + distance * direction
        (value, _), grads = step(model, lm_loss, data)
        return float(value), float((grads["lm_head"]["lora_b"] * direction).sum())

    assert at(0)[1] == pytest.approx((at(0.02)[0] - at(-0.02)[0]) / 0.04, rel=0.01)
    assert at(0)[1] != pytest.approx(at(0, seed=2)[1], rel=0.05)


def test_the_model_and_the_generator_are_left_as_stock_leaves_them():
    model, data = adapted(build(), dropout=0.5), batch()
    before = type(model.model), dict(vars(model.model))
    results = []
    for fn in (lm_loss, default_loss):
        mx.random.seed(1)
        results.append([step(model, fn, data), mx.random.uniform()])
    assert_close(*results)
    assert (type(model.model), vars(model.model)) == before


OUTSIDE = mx.array([2.0] * VOCABULARY)
UNSAFE = {
    "running sum": lambda self, h, _: self.head(mx.cumsum(h, axis=1)),
    "batch maximum": lambda self, h, _: self.head(mx.minimum(h, 100 * h.max())),
    "batch mean": lambda self, h, _: self.head(h - h.mean(0, keepdims=True)),
    "reversed": lambda self, h, _: self.head(h[:, ::-1]),
    "softmax over tokens": lambda self, h, _: self.head(h * mx.softmax(h.sum(-1), -1)[..., None]),
    "position": lambda self, h, _: self.head(h + mx.arange(h.shape[1])[:, None]),
    "length": lambda self, h, _: self.head(h / h.shape[1]),
    "branch on size": lambda self, h, _: self.head(2 * h if h.shape[1] > 20 else h),
    "token ids": lambda self, h, ids: self.head(h * ids[..., None]),
    "shared noise": lambda self, h, _: self.head(h + 0 * mx.random.normal((8,))),
    "dropped weights": lambda self, h, _: self.head(h + 0 * self.dropout(self.norm.bias)),
    "outside array": lambda self, h, _: self.head(h) * OUTSIDE,
    "trunk twice": lambda self, h, ids: self.head(h + self.trunk(ids)),
    "block reused": lambda self, h, _: self.head(self.trunk.layers[0](h)),
    "reads a value": lambda self, h, _: self.head(h) / h.max().item(),
}


@pytest.mark.parametrize("fault", UNSAFE)
def test_a_head_that_is_not_per_token_gets_the_stock_loss(fault):
    with pytest.warns(RuntimeWarning, match="cannot be tiled"):
        assert_matches_stock(Custom(UNSAFE[fault]))


def test_a_head_with_a_side_effect_runs_once():
    seen = []
    model = Custom(lambda self, h, _: seen.append(h.shape) or self.head(h))
    with pytest.warns(RuntimeWarning, match="list.append"):
        lm_loss(model, *batch())
    assert seen == [(3, 11, 8)]


def test_a_head_that_writes_to_a_weight_does_so_once():
    def finish(self, hidden, _):
        gain = self.gain
        gain += 1
        return self.head(hidden)

    model = Custom(finish)
    with pytest.warns(RuntimeWarning, match="updates gain in place"):
        lm_loss(model, *batch())
    assert model.gain == 2.5


def test_a_model_with_no_trunk_warns_once():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_stock(model)
        assert_matches_stock(model)
    assert ["no submodule" in str(warning.message) for warning in caught] == [True]


def test_bad_shapes_are_refused():
    model, (ids, lengths) = Custom(), batch()
    with pytest.raises(ValueError, match=r"lengths of shape \(3, 2\), received \(3,\)"):
        lm_loss(model, ids, lengths[:, 1])
    with pytest.raises(ValueError, match=r"integer token ids.*received.*float32"):
        lm_loss(model, ids.astype(mx.float32), lengths)


def test_loss_scaling_saves_float16_gradients_from_underflow():
    model, data = Custom(vocabulary=40_000), batch(length=256)
    model.set_dtype(mx.float16)
    found = step(model, lambda *args: 1024 * lm_loss(*args)[0], data)[1]
    stock = step(model, lambda *args: 1024 * default_loss(*args)[0], data)[1]
    assert relative_error(found["trunk"], stock["trunk"]) < 2e-3


def test_jvp_matches_stock():
    model, data = Custom(lambda self, h, _: self.gain * self.head(h)), batch(length=23)

    def slope(fn):
        return mx.jvp(
            lambda t: fn(model.update({"gain": t}), *data)[0], [mx.array(2.0)], [mx.array(1.0)]
        )

    assert_close(slope(lm_loss), slope(default_loss))


def test_a_number_that_the_head_captures_keeps_its_gradient():
    model, data = Custom(), batch(length=23)

    def scaled(temperature, fn):
        model.finish = lambda self, h, _: temperature * self.head(h)
        return fn(model, *data)[0]

    with pytest.warns(match="not in the model's state"):
        found = mx.grad(scaled)(mx.array(2.0), lm_loss)
    assert_close([found], [mx.grad(scaled)(mx.array(2.0), default_loss)])
