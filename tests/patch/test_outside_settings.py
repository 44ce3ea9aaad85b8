"""An adapter whose strength is set inside the loss, and set back before the backward pass."""

from contextvars import ContextVar
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import patch, token_logprobs
from tests.support.compare import assert_close

STRENGTH, TABLE, VARIABLE = 1.0, {"strength": 1.0}, ContextVar("strength", default=1.0)
CONFIG = SimpleNamespace(strength=1.0)
SOURCES = {
    "global": lambda self: STRENGTH,
    "global dict": lambda self: TABLE["strength"],
    "config": lambda self: self.config.strength,
    "class attribute": lambda self: self.shared,
}


class Slider(nn.Module):
    shared = 1.0

    def __init__(self, source, outputs=8):
        super().__init__()
        self.linear, self.source, self.config, self.own = nn.Linear(8, outputs), source, CONFIG, 1.0
        self.a, self.b = mx.random.normal((8, 2)), mx.random.normal((2, outputs))

    def __call__(self, x):
        return self.linear(x) + self.source(self) * (x @ self.a) @ self.b


def gradients_at_minus_one(slider, run):
    def set_strength(value):
        global STRENGTH
        STRENGTH = TABLE["strength"] = CONFIG.strength = Slider.shared = slider.own = value
        VARIABLE.set(value)

    def loss():
        set_strength(-1.0)
        out = run()
        set_strength(1.0)
        return mx.square(out).mean()

    return nn.value_and_grad(slider, loss)()


@pytest.mark.parametrize("source", [lambda self: self.own, lambda self: VARIABLE.get()])
def test_an_adapter_runs_again_with_its_attributes_and_context_variables_as_they_were(source):
    slider, x = Slider(source), mx.random.normal((5, 8))
    expected = gradients_at_minus_one(slider, lambda: slider(x))
    assert patch(slider).projections
    assert_close(gradients_at_minus_one(slider, lambda: slider(x)), expected)


@pytest.mark.parametrize("source", SOURCES)
def test_an_adapter_that_has_changed_raises_rather_than_give_a_wrong_gradient(source):
    slider = Slider(SOURCES[source])
    patch(slider)
    with pytest.raises(RuntimeError, match="computes something else in the backward pass"):
        gradients_at_minus_one(slider, lambda: slider(mx.ones((5, 8))))


def test_a_tiled_head_that_has_changed_raises_rather_than_give_a_wrong_gradient():
    head, targets = Slider(SOURCES["config"], outputs=2**15), mx.zeros(1024, mx.int32)
    with pytest.raises(RuntimeError, match="computes something else in the backward pass"):
        gradients_at_minus_one(head, lambda: token_logprobs(head, mx.ones((1024, 8)), targets))
