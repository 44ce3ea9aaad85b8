import io
import re
import warnings
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import default_loss

from swiglu_mlx import device, patch
from swiglu_mlx.cli.measure import peak_bytes, relative_error
from swiglu_mlx.lm import loss
from swiglu_mlx.lm.loss import lm_loss, weighted_loss
from swiglu_mlx.step.running.checkpointing import checkpointing
from swiglu_mlx.transforms.trees import arrays_in
from tests.lm import tiles
from tests.lm.tiles import small_tiles  # noqa: F401
from tests.support.compare import assert_close
from tests.support.tiny_models import VOCABULARY, adapted, batch, build

pytestmark = pytest.mark.filterwarnings("error:lm_loss")  # a fallback would prove nothing


def step(model, fn, data):
    return nn.value_and_grad(model, fn)(model, *data)


def ops_in(tree):
    mx.export_to_dot(drawing := io.StringIO(), *arrays_in(tree))
    return Counter(re.findall(r'label ="(\w+)"', drawing.getvalue()))


def assert_matches_stock(model, tolerance=2e-5):
    data = batch(length=23)  # two tiles, and a shorter last one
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


@pytest.mark.parametrize("state", ["train", "eval", "freeze"])
def test_the_logits_are_never_all_alive(state):
    model = Custom(vocabulary=4096)
    getattr(model.head if state == "freeze" else model, state)()
    data = batch(4, 128, 4096)
    mx.eval(model.state, data)
    logits = 4 * 128 * 4096 * 4
    assert peak_bytes(lambda: step(model, default_loss, data), drained=True) >= logits
    assert peak_bytes(lambda: step(model, lm_loss, data), drained=True) < logits / 2


def test_tiles_see_only_the_weights_of_the_head(monkeypatch):
    seen, weighted_sum = [], loss.weighted_sum

    def spy(fn, shared, *tokens, **options):
        seen.extend(path for path, _ in tree_flatten(shared.parameters()))
        return weighted_sum(fn, shared, *tokens, **options)

    monkeypatch.setattr(loss, "weighted_sum", spy)
    lm_loss(build(), *batch(length=23))
    assert seen == ["model.lm_head.weight"]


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


def test_the_tiles_use_up_their_random_numbers():
    dropout, ones = nn.Dropout(0.5), mx.ones((64, 8))
    first, second = (
        loss.weighted_sum(lambda f, x: f(x).sum(1), dropout, ones, weights=mx.arange(64), tile=32)
        for _ in range(2)
    )
    assert first.item() != second.item()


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
    "batch mean": lambda self, h, _: self.head(h + h.mean(0, keepdims=True)),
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
    with pytest.warns(RuntimeWarning, match="a list or dict outside it"):
        lm_loss(model, *batch())
    assert seen == [(3, 11, 8)]


def test_a_head_that_writes_to_a_weight_does_so_once():
    def finish(self, hidden, _):
        gain = self.gain
        gain += 1
        return self.head(hidden)

    model = Custom(finish)
    with pytest.warns(RuntimeWarning, match="updates an array in place"):
        lm_loss(model, *batch())
    assert model.gain == 2.5


def test_a_model_with_no_trunk_warns_once():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_stock(model)
        assert_matches_stock(model)
    assert len(caught) == 1
    assert re.search("no submodule.*token_logprobs", str(caught[0].message))


def test_bad_shapes_are_refused():
    model, (ids, lengths) = Custom(), batch()
    with pytest.raises(ValueError, match=r"lengths of shape \(3, 2\) or .*, received \(3,\)"):
        lm_loss(model, ids, lengths[:, 1])
    with pytest.raises(ValueError, match=r"integer token ids.*received.*float32"):
        lm_loss(model, ids.astype(mx.float32), lengths)


def float16_errors(model, data, loss_scale):
    """How far our gradients, and stock's, are from those in float32."""

    def gradients(fn):
        return step(model, lambda *args: loss_scale * fn(*args)[0], data)[1]

    model.set_dtype(mx.float16)
    ours, stock = gradients(lm_loss), gradients(default_loss)
    model.set_dtype(mx.float32)
    exact = gradients(default_loss)
    return relative_error(ours, exact), relative_error(stock, exact)


@pytest.mark.parametrize("trained", [False, True])
def test_loss_scaling_saves_float16_gradients_from_underflow(trained):
    model, (ids, lengths) = Custom(), batch(length=23)
    model.head.bias[0] = 13  # so sure of token 0 that the other logits' gradients are near 1e-8
    if not trained:
        model.head.freeze()
    ours, _ = float16_errors(model, (0 * ids, lengths), loss_scale=4096)
    _, unscaled_stock = float16_errors(model, (0 * ids, lengths), loss_scale=1)
    assert ours < 0.01
    assert unscaled_stock > 0.05


@pytest.mark.parametrize("large", ["head", "hidden states"])
def test_float16_gradients_do_not_overflow_where_stock_does_not(large):
    model, (ids, lengths) = Custom(), batch(length=23)
    if large == "head":
        model.head.weight = 2000 * model.head.weight
        model.head.freeze()
    else:  # every row then adds much to the gradient of one target's weights
        model.trunk.layers[0].bias += 300
        ids = 0 * ids
    ours, stock = float16_errors(model, (ids, lengths), loss_scale=1)
    assert ours < max(2e-3, 1.5 * stock)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_a_frozen_head_runs_once_on_each_tile(dtype):
    model = Custom()
    model.head.freeze()
    model.set_dtype(dtype)
    with mx.stream(mx.cpu):
        result = step(model, lm_loss, batch(length=23))
    assert ops_in(result)["AddMM"] == 3 + 1  # for three tiles, and the trunk


def test_a_frozen_head_still_has_its_gradient_for_whoever_asks():
    model, data = Custom(), batch(length=23)
    weight = model.head.freeze().weight

    def gradient(fn):
        return mx.grad(lambda w: fn(model.update({"head": {"weight": w}}), *data)[0])(weight)

    assert_close(gradient(lm_loss), gradient(default_loss))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_head_reaches_blas_without_patch(monkeypatch, tied, training):
    monkeypatch.setattr(device, "has_fast_blas", lambda: True)
    monkeypatch.setattr(tiles, "TILE", 32)
    model = build(tie_word_embeddings=tied).train(training)
    nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith(("head", "tokens")))
    with mx.stream(mx.cpu):
        data = batch(4, 24)
        value, stock = lm_loss(model, *data)[0], default_loss(model, *data)[0]
    assert ops_in(value)["QuantizedMatmul"] == 0 < ops_in(stock)["QuantizedMatmul"]
    assert_close(value, stock)


def test_jvp_matches_stock():
    model, data = Custom(lambda self, h, _: self.gain * self.head(h)), batch(length=23)

    def slope(fn):
        return mx.jvp(
            lambda t: fn(model.update({"gain": t}), *data)[0], [mx.array(2.0)], [mx.array(1.0)]
        )

    with mx.stream(mx.cpu):  # a GPU's cross-entropy has no jvp, here as in stock
        assert_close(slope(lm_loss), slope(default_loss))


def test_a_number_that_the_head_captures_keeps_its_gradient():
    model, data = Custom(), batch(length=23)

    def scaled(temperature, fn):
        model.finish = lambda self, h, _: temperature * self.head(h)
        return fn(model, *data)[0]

    with pytest.warns(match="not in the model's state"):
        found = mx.grad(scaled)(mx.array(2.0), lm_loss)
    assert_close([found], [mx.grad(scaled)(mx.array(2.0), default_loss)])


def untiled(self, hidden, _):
    return self.head(hidden + 0 * mx.arange(hidden.shape[1])[:, None].astype(hidden.dtype))


each_route = pytest.mark.parametrize(
    ("options", "length", "training"),
    [({}, 23, True), ({}, 23, False), ({}, 5, True), ({"finish": untiled}, 5, True)],
    ids=["tiled", "eval mode", "one tile", "whole logits"],
)


@each_route
def test_nothing_to_predict_gives_zeros(options, length, training):
    model, (ids, _) = Custom(**options).train(training), batch(length=length)
    model.head.weight *= 1e38  # whose logits overflow
    model.trunk.layers[0].bias += 100
    result = step(model, lm_loss, (ids, [[600, length]]))
    assert [path for path, array in tree_flatten(result) if array.any()] == []


@each_route
def test_logits_that_overflow_where_nothing_counts_are_harmless(options, length, training):
    model, (ids, lengths) = Custom(**options).train(training), batch(length=length)
    padding = mx.arange(length + 1) > lengths[:, 1:]
    data = mx.where(padding, 0, mx.maximum(ids, 1)), lengths
    model.head.weight *= 20
    model.head.bias[0] = -mx.inf  # a head may rule the padding token out
    model.set_dtype(mx.float16)
    expected = step(model, lm_loss, data)
    model.trunk.embedding.weight[0] = 30_000
    assert mx.isinf(model(data[0])[..., 1:]).any()
    assert_close(step(model, lm_loss, data), expected, 1e-3, allow_zeros=True)


@pytest.mark.parametrize("lengths", [mx.array([[3, 20]]), [[3, 20]], [(3, 20)] * 3, None])
def test_every_form_of_lengths(lengths):
    model, (ids, _) = Custom(), batch(length=23)
    each_row = mx.array([[1, 23] if lengths is None else [3, 20]] * 3)
    found = step(model, lm_loss, [ids] if lengths is None else [ids, lengths])
    assert_close(found, step(model, default_loss, (ids, each_row)), allow_zeros=True)


def test_a_counted_target_outside_the_vocabulary_gives_nan():
    model, (ids, _) = Custom(), batch(length=23)
    ids[:, -1] = VOCABULARY
    assert mx.isnan(lm_loss(model, ids)[0])
    assert mx.isfinite(lm_loss(model, ids, [[1, 22]])[0])


@each_route
def test_the_head_may_run_at_chosen_positions(options, length, training):
    model, (ids, _) = Custom(**options).train(training), batch(length=length - 1)
    positions = mx.random.randint(0, ids.size, (2 * length,))
    targets = mx.random.randint(0, VOCABULARY, positions.shape)
    weights = mx.maximum(mx.random.normal(positions.shape), 0)

    def plain(model, ids, targets, weights, positions):
        logits = model(ids).flatten(0, 1)[positions]
        return (weights * nn.losses.cross_entropy(logits, targets)).sum()

    data = ids, targets, weights, positions
    assert_close(step(model, weighted_loss, data), step(model, plain, data), allow_zeros=True)


def note_call(module, x):
    """Update a module's state in each way that models do."""
    module.calls = getattr(module, "calls", 0) + 1
    module.mean = 0.9 * module.get("mean", 0) + 0.1 * mx.stop_gradient(x).mean()
    module.history = [*module.get("history", []), x.shape]
    module.penalty = mx.square(x).mean()
    module.pop("until_first_call", None)
    return x


class NotingBlock(nn.Linear):
    def __call__(self, x):
        return note_call(self, super().__call__(x))


class NotingTrunk(Trunk):
    def __call__(self, ids):
        return note_call(self, super().__call__(ids))


@pytest.mark.parametrize("place", ["block", "trunk", "root"])
def test_a_model_updates_its_own_state_exactly_once(place):
    def run(fn):
        mx.random.seed(0)
        model = owner = Custom()
        if place == "block":
            model.trunk.layers[0] = owner = NotingBlock(8, 8)
        elif place == "trunk":
            model.trunk = owner = NotingTrunk(VOCABULARY)
        else:
            model.finish = lambda self, hidden, _: self.head(note_call(self, hidden))
        owner.until_first_call = []
        owner.freeze(keys=["mean", "penalty"], recurse=False)
        for _ in range(2):
            result = step(model, lambda *args: fn(*args)[0] + owner.penalty, batch(length=23))
        return (result, owner.mean), (owner.calls, owner.history, set(owner), set(vars(owner)))

    reason = {"root": "not be safe to repeat", "trunk": "changes state"}.get(place)
    with pytest.warns(match=reason) if reason else nullcontext():
        arrays, rest = run(lm_loss)
    expected_arrays, expected_rest = run(default_loss)
    assert_close(arrays, expected_arrays, allow_zeros=True)
    assert rest == expected_rest


def test_the_root_and_a_block_see_each_others_updates_through_the_live_model():
    class Block(nn.Module):
        def __call__(self, x):
            model.penalty = mx.square(x).mean()
            return model.trunk.gain * x

    class Root(Custom):
        def __call__(self, ids):
            self.trunk.gain = 2 * self.gain
            logits = super().__call__(ids)
            self.total = 3 * self.pop("penalty")
            del self.trunk.gain
            return logits

    model, data = Root(), batch(length=23)
    model.trunk.layers[0] = Block()
    with pytest.warns(match="cannot be tiled"):
        found = lm_loss(model, *data), model.pop("total")
    assert "penalty" not in model
    assert "gain" not in model.trunk
    assert_close(found, (default_loss(model, *data), model.total))


def test_checkpointed_blocks_still_run_again():
    model, calls = Custom(), []

    class Block(nn.Linear):
        def __call__(self, x):
            calls.append(x.shape)
            return super().__call__(x)

    model.trunk.layers[0] = Block(8, 8)
    with checkpointing(model.layers):
        step(model, lm_loss, batch())
    assert len(calls) == 2


@pytest.mark.parametrize("tied", [False, True])
def test_a_patched_model_is_tiled(tied):
    model = adapted(build(tie_word_embeddings=tied), keys=["lm_head", "mlp.up_proj"])
    patch(model)
    assert_matches_stock(model)


def test_a_model_that_returns_no_array_is_pointed_to_token_logprobs():
    model = Custom(lambda self, hidden, _: SimpleNamespace(logits=self.head(hidden)))
    with pytest.raises(TypeError, match=r"received SimpleNamespace.*token_logprobs"):
        lm_loss(model, *batch())


@pytest.mark.parametrize("start", [lambda: 1.0, lambda: mx.array(1.0)], ids=["number", "array"])
def test_a_head_sees_the_state_from_before_the_trunk_changed_it(start):
    class CountingTrunk(Trunk):
        def __call__(self, ids):
            self.calls += 1
            return super().__call__(ids)

    class Model(Custom):
        def __call__(self, ids):
            gain = 1 * self.trunk.calls
            return gain * self.head(self.trunk(ids))

    def run(fn):
        mx.random.seed(0)
        model = Model()
        model.trunk = CountingTrunk(VOCABULARY)
        model.trunk.calls = start()
        return fn(model, *batch(length=23))[0]

    with pytest.warns(RuntimeWarning, match="changes state"):
        assert_close(run(lm_loss), run(default_loss))
