import gc

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from swiglu_mlx import SwiGLU, lm_loss, lm_value_and_grad, patch
from swiglu_mlx.cli.measure import peak_bytes, relative_error
from tests.step.support import (
    Bigram,
    assert_matches_stock,
    half_adapted,
    stock,
    stock_logprobs,
    stock_weighted,
    with_start,
)
from tests.support import architectures
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import VOCABULARY, adapted, build, uneven_batch


def quantized(model):
    nn.quantize(model, group_size=32)
    return model


def with_dora(model):
    linear_to_lora_layers(model.freeze(), 2, {"rank": 4, "scale": 2.0, "dropout": 0.0}, True)
    nudged = tree_map(lambda p: p + 0.1 * mx.random.normal(p.shape), model.trainable_parameters())
    return model.update(nudged)


KINDS = {
    "full": build,
    "lora": lambda: adapted(build()),
    "qlora": lambda: adapted(quantized(build())),
    "dora": lambda: with_dora(build()),
    "tied": lambda: build(tie_word_embeddings=True),
    "experts": lambda: adapted(architectures.build("qwen3_moe", num_hidden_layers=2)),
}


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_patched_model_gets_the_results_of_mlx_lm(kind, checkpoint):
    model, data = KINDS[kind](), uneven_batch()
    expected = stock(model, data)
    mx.eval(expected)
    patch(model, recompute=checkpoint)
    step = lm_value_and_grad(model, max_tokens=96, checkpoint=checkpoint)
    assert_close(step(*data), expected, 1e-4)
    assert (step.positions_given, step.positions_run) == (480, 96 + 64 + 2 * 24)
    assert 114 <= step.positions_scored < 150  # of which 114 count


def test_a_head_that_cannot_be_tiled_still_gets_trimmed_rows():
    model, data = (
        type("Untiled", (Bigram,), {})(),  # each class is warned of once
        (mx.random.randint(0, VOCABULARY, (2, 641)), mx.array([[9, 600], [4, 9]])),
    )
    step = lm_value_and_grad(model)
    with pytest.warns(RuntimeWarning, match="cannot be tiled"):
        assert_matches_stock(step, model, data)
    assert step.positions_run == 608 + 16


@pytest.mark.parametrize(
    ("lengths", "same"),
    [(None, [[1, 96]] * 5), ([[4, 30]], [[4, 30]] * 5), ([0, 500], [[1, 96]] * 5)],
)
def test_lengths_take_every_form(lengths, same):
    model, (batch, _) = Bigram(), uneven_batch()
    assert_close(lm_value_and_grad(model)(batch, lengths), stock(model, (batch, mx.array(same))))


def test_a_batch_in_which_nothing_counts_gives_zeros():
    model, (batch, _) = Bigram(), uneven_batch()
    step = lm_value_and_grad(model)
    (loss, count), grads = step(batch, [[600, 97]])
    assert (loss.item(), count.item(), step.positions_run) == (0, 0, 0)
    assert [value.item() for value in step.loss(batch, [[600, 97]])] == [0, 0]
    assert all(
        mx.array_equal(g, 0 * p)
        for (_, g), (_, p) in zip(
            tree_flatten(grads), tree_flatten(model.parameters()), strict=True
        )
    )


def test_the_loss_alone_follows_the_mode():
    model, data = adapted(build(), dropout=0.5), uneven_batch()
    step = lm_value_and_grad(model)
    in_training = step.loss(*data)[0].item()
    model.eval()
    assert_close(step.loss(*data), default_loss(model, *data))
    assert abs(in_training - step.loss(*data)[0].item()) > 1e-4
    assert step.positions_run < step.positions_given


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_half_precision_keeps_its_dtypes_and_is_summed_without_loss(dtype):
    model = Bigram()
    model.set_dtype(dtype)
    row = mx.random.randint(0, VOCABULARY, (1, 17))
    # A sum in the model's own dtype would be off by far more than the one rounding allowed here.
    _, one = lm_value_and_grad(model)(row)
    (loss, _), many = lm_value_and_grad(model, max_tokens=1)(mx.repeat(row, 64, axis=0))
    assert loss.dtype == mx.float32
    assert_close(many["head"]["bias"], one["head"]["bias"], mx.finfo(dtype).eps)


def test_float16_gradients_are_as_accurate_as_those_of_mlx_lm():
    model, data = adapted(build()), uneven_batch()
    model.set_dtype(mx.float16)
    found, theirs = lm_value_and_grad(model, max_tokens=1)(*data)[1], stock(model, data)[1]
    model.set_dtype(mx.float32)
    exact = stock(model, data)[1]
    assert relative_error(found, exact) < 1.1 * relative_error(theirs, exact)


def test_the_peak_follows_the_largest_group():
    model, batch = build(), mx.random.randint(0, VOCABULARY, (8, 129))
    mx.eval(model.state, batch)
    peaks = [
        peak_bytes(lambda n=n: lm_value_and_grad(model, max_tokens=n)(batch), drained=True)
        for n in (128, 1024)
    ]
    assert peaks[0] < peaks[1] / 3


def test_any_tokens_can_count_with_weights_of_either_sign():
    model, (batch, lengths) = adapted(build()), uneven_batch()
    weights = mx.random.normal(batch.shape) * (mx.random.uniform(shape=batch.shape) < 0.3)
    position = mx.arange(batch.shape[1])
    within = weights * ((lengths[:, :1] <= position) & (position <= lengths[:, 1:]))
    step, expected = lm_value_and_grad(model), stock_weighted(model, batch, within)
    assert_close(step(batch, lengths, weights=weights), expected)
    assert_close(step.loss(batch, weights=within), expected[0])
    assert_close(lm_loss(model, batch, lengths, weights=weights), expected[0])
    assert_close(step(batch, weights=within != 0), stock_weighted(model, batch, within != 0))
    logprobs = step.logprobs(batch, weights=within)
    assert logprobs.dtype == mx.float32
    assert_close(logprobs, mx.where(within != 0, stock_logprobs(model, batch), 0))


def test_batches_of_different_widths_accumulate_as_one():
    model, (batch, _) = adapted(build()), uneven_batch()
    weights = mx.ones(batch.shape)
    weights[2:, 41:] = 0
    window = [(batch[:2], None), (batch[2:, :41], weights[2:, :41])]
    found = lm_value_and_grad(model).accumulate(window)
    assert_close(found, stock_weighted(model, batch, weights))


def test_a_few_counted_tokens_cost_the_head_little():
    model = adapted(build(vocab_size=4000))
    step, batch = lm_value_and_grad(model), mx.random.randint(0, 4000, (1, 1025))
    assert_matches_stock(step, model, (batch, mx.array([[1017, 1024]])))
    assert step.positions_scored <= 16


def test_a_model_in_eval_mode_takes_less_memory_than_stock():
    model = adapted(build(intermediate_size=512, vocab_size=2000)).eval()
    data = mx.random.randint(0, 2000, (8, 65)), mx.array([[1, 64]] * 8)
    mx.eval(model.state, data)
    theirs = peak_bytes(lambda: stock(model, data), drained=True)
    patch(model)
    assert peak_bytes(lambda: lm_value_and_grad(model)(*data), drained=True) < theirs / 2


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_model_may_vmap_the_layer(recompute, checkpoint):
    class EachRow(nn.Sequential):
        def __call__(self, x):
            return mx.vmap(self.layers[0])(x)

    model = build()
    model.layers[1].mlp = EachRow(
        SwiGLU(32, 64, recompute=recompute, tile_tokens=recompute * 16 or None)
    )
    assert_matches_stock(lm_value_and_grad(model, checkpoint=checkpoint), model, uneven_batch())


def test_nothing_of_a_call_outlives_its_results():
    model, data = half_adapted(2), with_start()
    step = lm_value_and_grad(model)
    mx.eval(step(*data))
    gc.collect()
    gc.disable()
    try:
        mx.synchronize()
        before = mx.get_active_memory()
        mx.eval(step(*data), step.logprobs(*data))
        mx.synchronize()
        assert mx.get_active_memory() - before < 2000
    finally:
        gc.enable()


@pytest.mark.default_dispatch
@pytest.mark.parametrize("rows", [2, 40])
def test_full_tuning_never_takes_more_memory_than_stock(rows):
    """The weights outweigh a small batch, which a sum of gradients would then make worse."""
    model = build(hidden_size=256, intermediate_size=512, num_hidden_layers=6)
    lengths = mx.array([[1, 16], [1, 8]] * (rows // 2))
    data = mx.random.randint(0, VOCABULARY, (rows, 17)), lengths
    mx.eval(model.state, data)

    def use_up(step):
        """As an optimizer does, from the last block down, so that they are never all held."""
        grads = tree_flatten(step(*data)[1])
        while grads:
            mx.eval(grads.pop()[1].sum())

    theirs = peak_bytes(lambda: use_up(lambda *data: stock(model, data)), drained=True)
    patch(model)
    step = lm_value_and_grad(model, max_tokens=8 * rows)
    use_up(step)
    assert peak_bytes(lambda: use_up(step), drained=True) < theirs + 1024  # for its scalars


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "positive integer, received 0"),
        ({"max_tokens": 2.5}, "positive integer, received 2.5"),
        ({"checkpoint": "yes"}, "True or False, received 'yes'"),
        ({"memory_limit": "8GB"}, "positive integer, received '8GB'"),
        ({"checkpoint": True}, "model.layers, which Bigram lacks"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lm_value_and_grad(Bigram(), **options)
