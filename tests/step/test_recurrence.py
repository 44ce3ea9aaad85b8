"""Without Metal, ``mx.fast.gated_delta_update`` is MLX's own loop, with the kernels' interface."""

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

from swiglu_mlx import device
from swiglu_mlx.step.running import recurrence
from swiglu_mlx.step.running.recurrence import fused_recurrence
from tests.support import architectures
from tests.support.compare import assert_close
from tests.support.gradients import through_a_cache
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import VOCABULARY, adapted


@pytest.fixture(autouse=True)
def as_on_metal(monkeypatch):
    monkeypatch.setattr(device, "gpu_backend", lambda: "metal")
    monkeypatch.setattr(recurrence, "SEGMENT_TOKENS", 4)
    monkeypatch.setattr(recurrence, "TRIAL_TOKENS", 3)
    recurrence._agrees_with_loop.cache_clear()


def gradients_of(name):
    model = adapted(architectures.build(name))
    start, rows = (mx.random.randint(0, VOCABULARY, shape) for shape in [(1, 3), (2, 6)])
    return lambda: through_a_cache(model, start, rows)


def layer_inputs(dtype=mx.float32):
    q, k, v = (0.2 * mx.random.normal((2, 6, heads, 32), dtype) for heads in (1, 1, 2))
    return q, k, v, *mx.random.normal((2, 2, 6, 2), dtype), *mx.random.normal((2, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])  # a decay per head, and per key
def test_gradients_are_the_loops_also_through_a_carried_state(name):
    gradients = gradients_of(name)
    with fused_recurrence():
        found = gradients()
    assert_close(found, gradients(), 1e-4, allow_zeros=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("mask", [None, mx.arange(12).reshape(2, 6) > 2], ids=["whole", "masked"])
def test_half_precision_and_masks_give_the_loops_results(dtype, mask):
    inputs = layer_inputs(dtype)
    with fused_recurrence():
        found = gated_delta.gated_delta_update(*inputs, mask=mask, use_kernel=False)
    assert_close(found, gated_delta.gated_delta_update(*inputs, mask=mask, use_kernel=False), 0.02)


def test_a_kernel_that_loses_the_states_gradient_warns_and_is_not_used(monkeypatch):
    right = mx.fast.gated_delta_update

    def wrong(*arrays):
        return right(*arrays[:-1], mx.stop_gradient(arrays[-1]))

    monkeypatch.setattr(mx.fast, "gated_delta_update", wrong)
    gradients = gradients_of("qwen3_5")
    with pytest.warns(RuntimeWarning, match="fused recurrence failed"), fused_recurrence():
        found = gradients()
    assert_close(found, gradients(), 0, allow_zeros=True)


def test_the_trial_runs_inside_compile_and_draws_no_random_numbers():
    mx.enable_compile()
    inputs = layer_inputs()
    mx.random.seed(1)
    expected = mx.random.normal()
    mx.random.seed(1)
    with fused_recurrence():
        mx.compile(lambda *a: gated_delta.gated_delta_update(*a, use_kernel=False))(*inputs)
    assert mx.random.normal() == expected


def test_mlx_lm_is_as_it_was_after_nesting_and_an_error():
    loop = gated_delta.gated_delta_ops
    with pytest.raises(KeyError), fused_recurrence(), fused_recurrence():
        raise KeyError
    assert gated_delta.gated_delta_ops is loop
