import gc
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from swiglu_mlx import SwiGLU, lm_value_and_grad, patch, unpatch
from swiglu_mlx import step as step_module
from swiglu_mlx.cli.measure import peak_bytes, relative_error
from swiglu_mlx.step import compiled
from swiglu_mlx.transforms.trees import outline
from tests.support import architectures
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import VOCABULARY, adapted, build, uneven_batch

pytestmark = pytest.mark.filterwarnings("error:For .* lm_value_and_grad")


@pytest.fixture
def traces(monkeypatch):
    """Turns compiling on, and lists the shape of each group that is traced or run uncompiled."""
    mx.enable_compile()
    shapes, original = [], step_module.weighted_loss

    def listed(model, ids, *rest):
        shapes.append(ids.shape)
        return original(model, ids, *rest)

    monkeypatch.setattr(step_module, "weighted_loss", listed)
    return shapes


class Bigram(nn.Module):
    """The smallest causal model, which is quick to compile. ``mix`` changes its hidden states."""

    def __init__(self, mix=None):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.mix = nn.Identity() if mix is None else mix
        self.head = nn.Linear(8, VOCABULARY)
        self.gain = 1.0

    def __call__(self, ids):
        return self.head(self.gain * self.mix(self.embed(ids)))


def stock(model, data):
    return nn.value_and_grad(model, default_loss)(model, *data)


def assert_matches_stock(step, model, data, tolerance=2e-5):
    found = step(*data)
    assert_close(found, stock(model, data), tolerance)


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
    assert (step.positions_given, step.positions_run, step.positions_scored) == (480, 224, 152)


NOT_TRIMMED = {
    "bailing_hybrid": "depends on their length",  # only in how it chunks, but that cannot be told
    "dbrx": "cannot be traced",
    "phi3small": "later tokens",  # mlx-lm adds its causal mask to the scores, as ones and zeros
    "spark2_5": "cannot be traced",
}


@pytest.mark.filterwarnings("ignore:lm_loss holds")
@pytest.mark.parametrize(
    "name",
    architectures.swept(
        *("cohere2", "deepseek_v3", "gemma2", "gemma3n", "gemma4_text", "gpt2", "gpt_oss"),
        *("granite", "lfm2", "llama4", "mamba2", "ministral3", "mixtral", "phi3", "phi3small"),
    ),
)
def test_an_architecture_gets_the_results_of_mlx_lm(name):
    model, (batch, lengths) = architectures.build(name), uneven_batch()
    data = batch % (VOCABULARY - 1), lengths  # phi3small never predicts the last token
    step, reason = lm_value_and_grad(model), NOT_TRIMMED.get(name)
    with pytest.warns(RuntimeWarning, match=reason) if reason else nullcontext():
        loss, grads = step(*data)
    expected_loss, expected_grads = stock(model, data)
    assert_close(loss, expected_loss)
    assert relative_error(grads, expected_grads) < 1e-4
    assert (step.positions_run > 0.6 * step.positions_given) == (name in NOT_TRIMMED)


def test_a_head_that_cannot_be_tiled_still_gets_trimmed_rows():
    model, data = (
        Bigram(),
        (mx.random.randint(0, VOCABULARY, (2, 641)), mx.array([[9, 600], [4, 9]])),
    )
    step = lm_value_and_grad(model)
    with pytest.warns(RuntimeWarning, match="cannot be tiled"):
        assert_matches_stock(step, model, data)
    assert step.positions_run == 640 + 32


@pytest.mark.parametrize(
    ("lengths", "same"),
    [(None, [[1, 96]] * 5), ([[4, 30]], [[4, 30]] * 5), ([[0, 500]], [[1, 96]] * 5)],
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
    row = mx.random.randint(0, VOCABULARY, (1, 33))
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


# Models whose tokens are not independent of the rest of the batch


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


def test_a_model_updates_its_own_state_once_a_step(traces):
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
    assert step.positions_run == 2048 + 32


def test_dropout_in_experts_is_not_taken_for_mixing():
    model = adapted(architectures.build("qwen3_moe", num_experts_per_tok=3), dropout=0.5)
    step = lm_value_and_grad(model)
    step.loss(*uneven_batch())
    assert step.positions_run < 4 * 96


# Compiling


def test_a_shape_is_traced_once_and_sees_updated_weights(traces):
    model, data, optimizer = Bigram(), uneven_batch(), optim.SGD(1.0)
    step = lm_value_and_grad(model, max_tokens=96)
    for _ in range(3):
        assert_matches_stock(step, model, data)
        optimizer.update(model, stock(model, data)[1])
    assert traces == [(1, 96), (1, 64), (2, 32)]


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
    row = mx.arange(33)[None]
    step = lm_value_and_grad(model, max_tokens=1)

    def share_dropped(batch):
        return (step(batch)[1]["embed"]["weight"][:32] == 0).mean().item()

    assert share_dropped(row) == pytest.approx(1 / 2, abs=0.1)
    assert share_dropped(mx.repeat(row, 2, axis=0)) == pytest.approx(1 / 4, abs=0.1)
    mx.random.seed(1)
    first, second = step(row), step(row)
    assert relative_error(first[1], second[1]) > 0.1
    mx.random.seed(1)
    assert_close(first, stock(model, (row, mx.array([[1, 32]]))))
    assert traces == [(1, 32)]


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "positive integer, received 0"),
        ({"max_tokens": 2.5}, "positive integer, received 2.5"),
        ({"checkpoint": "yes"}, "True or False, received 'yes'"),
        ({"checkpoint": True}, "model.layers, which Bigram lacks"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lm_value_and_grad(Bigram(), **options)
