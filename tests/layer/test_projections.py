"""Quantized, adapted and unknown projections give what calling them gives."""

import itertools
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from swiglu_mlx.core.linears import Repeatable
from swiglu_mlx.core.mlp import eval_projection, lean_linear
from swiglu_mlx.transforms.randomness import current_key, replaying
from tests.support.compare import assert_close
from tests.support.layers import (
    MODES,
    NAMES,
    Recorder,
    as_loss,
    convert,
    gradients,
    make,
    ours,
    plain,
    primitives,
)

WHOLE = {"recompute": True}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
# On the CPU, only the longer input is multiplied in float32.
each_length = pytest.mark.parametrize("tokens", [3, 40])
FORMATS = [
    *itertools.product(["affine"], [2, 3, 4, 5, 6, 8], [32, 64, 128]),
    ("mxfp4", 4, 32),
    ("nvfp4", 4, 16),
    ("mxfp8", 8, 32),
]


def seeded_gradients(forward, layer, x, seed=1):
    mx.random.seed(seed)
    return gradients(forward, layer, x)


@each_length
@pytest.mark.parametrize(("mode", "bits", "group_size"), FORMATS)
def test_every_quantization_format(mode, bits, group_size, tokens):
    layer, x = make(dims=128, hidden=256), mx.random.normal((tokens, 128))
    nn.quantize(layer, group_size, bits, mode=mode)
    layer.unfreeze(keys=["scales", "biases", "bias"] if mode == "affine" else "bias")
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


@each_mode
@pytest.mark.parametrize(
    "kinds",
    list(itertools.product(["dense", "quantized", "qlora", "dora"], repeat=3)),
    ids="-".join,
)
def test_any_mix_of_kinds(kinds, mode):
    layer, x = make(kinds, **mode), mx.random.normal((2, 5, 32))
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


@each_mode
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_a_base_can_train_with_its_adapter(kind, mode):
    layer, x = make(kind, **mode).unfreeze(), mx.random.normal((9, 32))
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


def test_dora_has_a_gradient_where_its_magnitude_is_zero():
    layer, x = make("dora"), mx.random.normal((9, 32))
    layer.up_proj.m = layer.up_proj.m * (mx.arange(64) % 2)
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


@each_length
@pytest.mark.parametrize("mode", [{}, WHOLE, MODES["recompute"]])
@pytest.mark.parametrize("kind", ["dense", "quantized", "lora", "qlora", "dora", "qdora"])
@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        (mx.bfloat16, mx.bfloat16),
        (mx.float16, mx.float16),
        (mx.bfloat16, mx.float32),
        (mx.float32, mx.bfloat16),
    ],
)
def test_mixed_dtypes_give_stocks_dtypes(weights, inputs, kind, mode, tokens):
    layer, x = make(kind, dtype=weights, **mode), mx.random.normal((tokens, 32)).astype(inputs)
    assert layer(x).dtype == plain(layer, x).dtype
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x), tolerance=0.05)


@pytest.mark.parametrize(("base", "tolerance"), [(mx.float32, 2e-6), (mx.float16, 2e-3)])
def test_bfloat16_adapters_do_not_round_a_more_precise_layer(base, tolerance):
    layer, x = make("lora", dtype=base), mx.random.normal((3, 32)).astype(base)
    for name in NAMES:
        layer[name].lora_a = layer[name].lora_a.astype(mx.bfloat16)
        layer[name].lora_b = (10 * layer[name].lora_b).astype(mx.bfloat16)
    assert_close(layer(x), plain(layer, x), tolerance)


def test_small_float32_adapters_do_not_underflow_on_a_float16_base():
    layer, x = make("lora", dtype=mx.float16), mx.random.normal((3, 32)).astype(mx.float16)
    for name in NAMES:
        layer[name].lora_b *= 1e-6
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x), tolerance=0.01)


@pytest.mark.parametrize("mode", [{}, WHOLE])
@pytest.mark.parametrize("kind", ["lora", "qlora", "dora"])
def test_dropout_draws_the_masks_that_stock_draws(kind, mode):
    layer, x = make(kind, dropout=0.3, **mode), mx.random.normal((2, 5, 32))
    found, next_draw = seeded_gradients(ours, layer, x), mx.random.uniform()
    assert_close(found, seeded_gradients(plain, layer, x))
    assert mx.random.uniform() == next_draw


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_gradients_belong_to_the_masks_of_each_tile(compiled):
    def plain_in_tiles(layer, x):
        other_keys = mx.random.split(~current_key(), 2)
        tiles = [plain(layer, x[:4])]
        for start, key in zip((4, 8), other_keys, strict=True):
            with replaying(key):
                tiles.append(plain(layer, x[start : start + 4]))
        return mx.concatenate(tiles)

    layer, x = make("lora", dropout=0.3, **MODES["recompute"]), mx.random.normal((10, 32))
    step = mx.value_and_grad(as_loss(ours, layer), (0, 1))
    if compiled:
        step = mx.compile(step, inputs=mx.random.state, outputs=mx.random.state)
    mx.random.seed(1)
    found = [step(layer.trainable_parameters(), x) for _ in range(2)]
    mx.random.seed(1)
    assert_close(found, [gradients(plain_in_tiles, layer, x) for _ in range(2)])
    assert found[0][0] != found[1][0]


def test_dropout_masks_differ_between_tiles():
    out = make("lora", dropout=0.3, **MODES["recompute"])(mx.ones((8, 32)))
    assert not mx.allclose(out[:4], out[4:])


def test_dropout_is_off_when_its_module_is_in_eval_mode():
    layer, x = make("lora", dropout=0.3), mx.random.normal((5, 32))
    for name in NAMES:
        layer[name].eval()
    assert_close(layer(x), plain(layer, x))


@each_mode
@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_projection_is_called_once(name, mode):
    layer, x = make("lora", **mode), mx.random.normal((2, 5, 32))
    layer[name] = Recorder(layer[name])
    with pytest.warns(match="recompute=True is ignored: a Recorder") if mode else nullcontext():
        found = seeded_gradients(ours, layer, x)
    assert layer[name].calls == 1
    assert_close(found, seeded_gradients(plain, layer, x))


def test_a_known_class_whose_call_was_replaced_is_called(monkeypatch):
    original = nn.Linear.__call__
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: original(self, mx.tanh(x)))
    layer, x = make("lora"), mx.random.normal((9, 32))
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


@pytest.mark.filterwarnings("ignore:recompute=True is ignored")
@each_mode
def test_a_subclass_of_a_known_kind_is_called(mode):
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layer, x = make("lora", **mode), mx.random.normal((9, 32))
    layer.gate_proj, layer.down_proj.linear = Doubled(32, 64), Doubled(64, 32)
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


@pytest.mark.filterwarnings("ignore:recompute=True is ignored")
@each_mode
@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize(
    "change",
    [
        lambda adapter: setattr(adapter, "scale", mx.array(2.0)),
        lambda adapter: setattr(adapter.linear.unfreeze(), "bias", mx.array(0.5)),
        lambda adapter: setattr(adapter.linear.unfreeze(), "bias", adapter.linear.bias[None]),
    ],
    ids=["scale", "scalar bias", "row of biases"],
)
def test_every_array_in_a_projection_gets_its_gradient(change, kind, mode):
    layer, x = make(kind, **mode), mx.random.normal((9, 32))
    for name in NAMES:
        change(layer[name])
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x), 1e-4)


@pytest.mark.parametrize("kind", ["lora", "qlora", "dora", "repeatable"])
def test_a_projection_outside_an_mlp_has_stocks_gradients(kind):
    module = convert(nn.Linear(32, 64), "lora" if kind == "repeatable" else kind, dropout=0.2)
    module, x = Repeatable(module) if kind == "repeatable" else module, mx.random.normal((9, 32))
    found = seeded_gradients(lean_linear, module, x)
    assert "CustomTransforms" in primitives(found)
    assert_close(found, seeded_gradients(ours, module, x))


@pytest.mark.filterwarnings("ignore:recompute=True is ignored")
@each_mode
def test_unfrozen_packed_weights_raise_as_in_stock(mode):
    layer = make("quantized", **mode).unfreeze()
    with pytest.raises(RuntimeError, match="no gradient wrt the quantized weights"):
        gradients(ours, layer, mx.ones((40, 32)))


def test_weight_gradients_lose_nothing_over_many_tiles():
    x = mx.random.normal((4, 32)).astype(mx.bfloat16)
    layer = make(dtype=mx.bfloat16, **MODES["recompute"])
    one, many = (gradients(ours, layer, mx.tile(x, (n, 1)))[1][0] for n in (1, 512))
    for (_, single), (_, total) in zip(tree_flatten(one), tree_flatten(many), strict=True):
        assert mx.array_equal(total, 512 * single)


def test_an_embeddings_bias_is_ignored_as_by_as_linear():
    embedding, x = nn.Embedding(8, 32), mx.random.normal((40, 32))
    embedding.bias = mx.ones(8)
    assert_close(eval_projection(embedding, x), embedding.as_linear(x))
