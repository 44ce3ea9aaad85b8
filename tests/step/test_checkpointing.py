import warnings
from copy import copy
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map
from mlx_lm.models.cache import ConcatenateKVCache, KVCache
from mlx_lm.tuner.trainer import default_loss

from benchmarks.contenders import stock_checkpointing
from benchmarks.estimate import replay
from benchmarks.estimate.graph import record
from swiglu_mlx import lm_value_and_grad
from swiglu_mlx.cli.measure import held_bytes, peak_bytes, relative_error
from swiglu_mlx.step.running.checkpointing import checkpointing
from tests.support import architectures, tiny_models
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.filterwarnings("error:.* is not checkpointed")


def gradients(model, data):
    return nn.value_and_grad(model, default_loss)(model, *data)


@pytest.mark.parametrize(
    "name", architectures.swept("afm7", "gemma4_text", "hunyuan", "llama", "mixtral", "talkie")
)
def test_an_architecture_keeps_its_gradients_and_peaks_no_higher_than_in_mlx_lm(name, monkeypatch):
    model, data = architectures.build(name), tiny_models.batch(2, 32, vocabulary=64)
    mx.eval(model.state, data)
    weights = tree_map(copy, model.parameters())
    monkeypatch.setattr(replay, "MAX_LAUNCHES", 0)  # free each array after its last use

    def replayed_peak():
        """From the order of the ops, as a measured peak varies by a twentieth from run to run."""
        model.update(tree_map(copy, weights))
        return replay.replay(record(gradients, model, data), in_flight=0).peak

    with stock_checkpointing(model, True):
        theirs = replayed_peak()
    with warnings.catch_warnings():
        if name == "iquestloopcoder":
            warnings.filterwarnings("ignore", ".* never calls")
        with checkpointing(model.layers):
            ours = replayed_peak()
            found = gradients(model, data)
    # In these two, MLX orders the ops inside one block a little differently.
    assert ours <= (1.04 if name in ("apertus", "kimi_k3") else 1.01) * theirs
    assert relative_error(found, gradients(model, data)) < 1e-5


def test_blocks_that_borrow_keys_and_values_do_not_pile_up():
    layer_types = ["sliding_attention", "full_attention"] * 5
    model = architectures.build(
        "gemma4_text", num_hidden_layers=10, num_kv_shared_layers=8, layer_types=layer_types
    )
    data = tiny_models.batch(1, 256)
    mx.eval(model.state, data)
    with stock_checkpointing(model, True):
        theirs = peak_bytes(lambda: gradients(model, data), drained=True)
    with checkpointing(model.layers):
        ours = peak_bytes(lambda: gradients(model, data), drained=True)
    assert ours < 1.2 * theirs  # piled up, they take four times as much


@pytest.mark.parametrize("training", [True, False])
def test_checkpointed_blocks_hold_little(training):
    model = tiny_models.build(num_hidden_layers=8, vocab_size=8).train(training)
    data = tiny_models.batch(4, 31, vocabulary=8)
    mx.eval(model.state, data)
    with checkpointing(model.layers):
        checkpointed = held_bytes(lambda: gradients(model, data))
    assert checkpointed < held_bytes(lambda: gradients(model, data)) / 5


def test_compiled_checkpointing_replays_dropout_and_draws_anew_each_step():
    blocks = [nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8, bias=False)) for _ in range(2)]
    model, x = nn.Sequential(*blocks), mx.random.normal((4, 8))
    mx.eval(model.state, x)

    def two_steps():
        mx.random.seed(1)
        state = [model.state, mx.random.state]
        grad = nn.value_and_grad(model, lambda x: model(x).sum())
        step = mx.compile(grad, inputs=state, outputs=state)
        return step(x), step(x)

    expected = two_steps()
    mx.enable_compile()
    with checkpointing(blocks):
        found = two_steps()
    assert_close(found, expected)
    assert relative_error(*found) > 0.1


def test_the_step_gives_the_same_gradients_under_dropout_in_less_memory():
    model = tiny_models.adapted(tiny_models.build(num_hidden_layers=6), dropout=0.3)
    data, results, peaks = tiny_models.uneven_batch(), [], []
    mx.eval(model.state, data)
    for checkpoint in (False, True):
        step = lm_value_and_grad(model, checkpoint=checkpoint)
        mx.random.seed(1)
        results.append(step(*data))
        mx.eval(results)
        peaks.append(peak_bytes(lambda step=step: step(*data), drained=True))
    assert_close(*results)
    assert peaks[1] < peaks[0] / 2


def test_a_block_may_take_keywords_and_return_any_tree():
    class Block(nn.Linear):
        def __call__(self, steps, x, *, gain, label):
            y = nn.Linear.__call__(self, x) * gain + steps
            return y, None, {"best": mx.stop_gradient(y.argmax()), "label": label}

    block, x = Block(4, 4), mx.random.normal((3, 4))

    def objective(x, gain):
        y, nothing, notes = block(mx.arange(4), x, gain=gain, label="a")
        assert (nothing, notes["label"]) == (None, "a")
        return y.flatten()[notes["best"]] ** 2

    grad = mx.grad(objective, argnums=(0, 1))
    with checkpointing([block]):
        found = grad(x, mx.array(2.0))
    assert_close(found, grad(x, mx.array(2.0)))


@pytest.mark.parametrize("kind", [KVCache, ConcatenateKVCache])
def test_gradients_pass_through_a_cache_that_blocks_write_and_read(kind):
    class Block(nn.Linear):
        def __call__(self, x, cache):
            y = mx.tanh(nn.Linear.__call__(self, x))
            keys, values = cache.update_and_fetch(y, x)
            return y * (keys * values).sum(axis=2, keepdims=True)

    model, x = nn.Sequential(Block(4, 4), Block(4, 4)), mx.random.normal((1, 1, 3, 4))

    def objective(x):
        cache = kind()
        for block in model.layers:
            x = block(x, cache)
        assert cache.offset == 6
        return x.sum() + cache.keys.square().sum()

    grad = nn.value_and_grad(model, objective)
    with checkpointing(model.layers):
        found = grad(x)
    assert_close(found, grad(x))


def test_a_block_that_is_given_a_function_is_reported_and_keeps_its_gradient():
    class Block(nn.Linear):
        def __call__(self, x, earlier):
            return nn.Linear.__call__(self, x) * earlier()

    block, x = Block(4, 4), mx.random.normal((3, 4))
    grad = mx.grad(lambda x: block(x, lambda: 2 * x).sum())
    message = "Block is not checkpointed: it is given a function"
    with pytest.warns(RuntimeWarning, match=message), checkpointing([block]):
        found = grad(x)
    assert_close(found, grad(x))


def test_blocks_that_the_model_never_calls_are_reported():
    step = lm_value_and_grad(architectures.build("iquestloopcoder"), checkpoint=True)
    with pytest.warns(RuntimeWarning, match="never calls 4 of its 4 blocks"):
        step(*tiny_models.batch())


def test_blocks_are_left_as_they_were_even_after_an_error():
    block = nn.Linear(4, 4)
    before = dict(vars(block))
    with pytest.raises(KeyError), checkpointing([block]):
        raise KeyError
    assert (type(block), vars(block)) == (nn.Linear, before)


def test_a_block_that_reads_arrays_from_a_shared_object_keeps_their_gradient():
    class Block(nn.Linear):
        def __call__(self, x):
            values = nn.Linear.__call__(self, x)
            return x + mx.tanh(values + vars(self.shared).setdefault("first_values", values))

    model, x = nn.Sequential(Block(4, 4), Block(4, 4)), mx.ones((3, 4))

    def grads():
        model.layers[0].shared = model.layers[1].shared = SimpleNamespace()
        return nn.value_and_grad(model, lambda: model(x).sum())()

    with pytest.warns(match="its shared holds arrays"), checkpointing(model.layers):
        found = grads()
    assert relative_error(found, grads()) < 1e-6
