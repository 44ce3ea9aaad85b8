import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import device
from swiglu_mlx.step.running import attention
from swiglu_mlx.step.running.attention import differentiable_attention
from swiglu_mlx.step.running.checkpointing import checkpointing
from tests.support import architectures
from tests.support.compare import assert_close
from tests.support.gradients import through_a_cache
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import VOCABULARY, adapted

ATTEND = mx.fast.scaled_dot_product_attention


def attend_as_metal_does(q, k, v, **options):
    """With sinks or few queries it raises, unless both passes are told to be unfused."""

    def check():
        has_kernel = options.get("sinks") is None and q.shape[2] > 8
        if not (has_kernel or mx.config.get("MLX_SDPA_VJP_FALLBACK", 0)):
            raise RuntimeError("Metal has no such backward pass")

    check()
    checked = mx.custom_function(lambda out: out)
    checked.vjp(lambda _, d_out, __: check() or d_out)
    return checked(ATTEND(q, k, v, **options))


@pytest.fixture
def on_metal(monkeypatch):
    """Calls a function as the step would on Metal, with one key head to a tile."""

    def call(fn):
        with monkeypatch.context() as patch:
            patch.setattr(device, "gpu_backend", lambda: "metal")
            patch.setattr(mx.fast, "scaled_dot_product_attention", attend_as_metal_does)
            patch.setattr(attention, "SCORES_PER_TILE", 1)
            with pytest.raises(RuntimeError, match="no such backward pass"):
                fn()
            with differentiable_attention():
                return fn()

    return call


@pytest.mark.parametrize(("name", "width"), [("gpt_oss", 45), ("llama", 8), ("llama", 1)])
def test_sinks_and_narrow_rows_train_also_with_more_keys_than_queries(on_metal, name, width):
    model = adapted(architectures.build(name, num_attention_heads=4))
    start, rows = (mx.random.randint(0, VOCABULARY, shape) for shape in [(1, 12), (2, width)])
    expected = through_a_cache(model, start, rows)
    assert_close(on_metal(lambda: through_a_cache(model, start, rows)), expected, allow_zeros=True)


@pytest.mark.parametrize("mask_shape", [(5, 7), (2, 1, 5, 7), (2, 6, 5, 7), (6, 5, 7)], ids=str)
def test_sinks_and_added_masks_get_their_gradients(on_metal, mask_shape):
    shapes = [(2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), mask_shape, (6,)]
    arrays = list(map(mx.random.normal, shapes))

    def loss(arrays):
        q, k, v, mask, sinks = arrays
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask, sinks=sinks)
        return out.sin().sum()

    found = on_metal(lambda: mx.value_and_grad(loss)(arrays))
    assert_close(found, mx.value_and_grad(loss)(arrays))


ROPE = mx.fast.rope


def rope_as_a_gpu_does(x, *args, freqs=None, **options):
    refused = mx.custom_function(lambda same: same)

    @refused.vjp
    def _(*_):
        raise RuntimeError("a GPU has no such backward pass")

    return ROPE(x, *args, freqs=None if freqs is None else refused(freqs), **options)


def test_blocks_with_their_own_rope_frequencies_can_be_checkpointed(on_metal, monkeypatch):
    scaling = {"rope_type": "llama3", "factor": 8.0}
    model = adapted(architectures.build("llama", rope_scaling=scaling))
    ids = mx.random.randint(0, VOCABULARY, (2, 12))
    gradients = nn.value_and_grad(model, lambda: model(ids).sin().sum())
    expected = gradients()

    def checkpointed():
        with checkpointing(model.layers):
            return gradients()

    monkeypatch.setattr(mx.fast, "rope", rope_as_a_gpu_does)
    assert_close(on_metal(checkpointed), expected)


def test_trained_rope_frequencies_get_no_silent_zero(on_metal, monkeypatch):
    def loss(freqs):
        x = mx.ones((1, 1, 3, 4))
        return mx.fast.rope(
            x, 4, traditional=False, base=None, scale=1, offset=0, freqs=freqs
        ).sum()

    monkeypatch.setattr(mx.fast, "rope", rope_as_a_gpu_does)
    assert mx.isnan(on_metal(lambda: mx.grad(loss)(mx.ones(2)))).all()
