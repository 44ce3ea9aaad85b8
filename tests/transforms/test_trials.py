"""An MLX whose random state works differently costs memory, but no gradient is wrong."""

from copy import copy

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import SwiGLU
from swiglu_mlx.transforms import private, randomness
from tests.support.compare import assert_close
from tests.support.layers import MODES, gradients, make, ours, plain

real_state = private.generator_state


@pytest.fixture(autouse=True)
def untried():
    randomness.can_replay.cache_clear()
    yield
    randomness.can_replay.cache_clear()


class Dropout:  # named like MLX's, so that it passes for MLX's own code
    def __call__(self, x):
        mx.random.uniform()
        return x * mx.random.bernoulli(self._p_1, x.shape) / self._p_1


@pytest.mark.filterwarnings("ignore:recompute=True is ignored")
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(
    "change",
    [
        (private, "generator_state", lambda: copy(real_state())),
        (mx.random, "state", None),
        (nn.Dropout, "__call__", Dropout.__call__),
    ],
    ids=["state is a copy", "state is gone", "dropout draws twice"],
)
def test_a_failed_trial_warns_once_and_leaves_it_to_autodiff(change, mode, monkeypatch, recwarn):
    layer, x = make("lora", dropout=0.3, **mode), mx.random.normal((9, 32))
    monkeypatch.setattr(*change)
    gradients(ours, layer, x)
    mx.random.seed(1)
    found = gradients(ours, layer, x)
    mx.random.seed(1)
    assert_close(found, gradients(plain, layer, x))
    assert sum("random numbers be replayed" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [mx.vmap, lambda f: mx.compile(f, mx.random.state)])
def test_the_trial_passes_inside_a_transform_and_draws_nothing(transform):
    expected = mx.random.uniform()
    mx.random.seed(0)
    assert transform(lambda x: x if randomness.can_replay() else -x)(mx.ones(1)).item() == 1
    assert mx.random.uniform() == expected


def test_a_key_and_loading_need_no_private_state(monkeypatch):
    monkeypatch.setattr(mx.random, "state", None)
    layer = SwiGLU(4, 8, key=mx.random.key(0))
    assert_close(SwiGLU.from_state_dict(layer.state_dict()).parameters(), layer.parameters(), 0)
