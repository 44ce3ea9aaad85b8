"""A class that we know by name is trusted only while it computes what we expect."""

import subprocess
import sys

import mlx.core as mx
import pytest
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear as Released

from swiglu_mlx import patch
from tests.support.compare import assert_close
from tests.support.layers import NAMES, gradients, make, ours, plain

UPDATES = {
    "scale over rank": lambda self, x: self.dropout(x) @ self.lora_a @ self.lora_b / 8,
    "later dropout": lambda self, x: self.dropout(x @ self.lora_a) @ self.lora_b,
    "detached": lambda self, x: mx.stop_gradient(self.dropout(x)) @ self.lora_a @ self.lora_b,
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_new_formula_under_an_old_name_gives_its_own_gradients(update):
    def call(self, x):
        return self.linear(x) + self.scale * update(self, x)

    call.__code__ = call.__code__.replace(co_qualname="LoRALinear.__call__")
    changed = type("LoRALinear", (Released,), {"__call__": call, "__module__": Released.__module__})
    layer, x = make("lora"), mx.random.normal((6, 32))
    for name in NAMES:
        layer[name].__class__ = changed
    with pytest.warns(RuntimeWarning, match="LoRALinear is not as we know it"):
        assert not patch(layer, strict=True).smaller_gain
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


def test_the_trials_pass_inside_any_transform_and_draw_nothing():
    script = """
import mlx.core as mx, mlx.nn as nn
from swiglu_mlx.core.linears import kind_of
modules = nn.Linear(64, 64), nn.Embedding(64, 64), nn.QuantizedLinear(64, 64)
mx.random.seed(0)
for module, transform in zip(modules, [lambda f: mx.compile(f, shapeless=True), mx.vmap, mx.grad]):
    transform(lambda x: x.sum() if kind_of(module) else None)(mx.ones(2))
assert mx.array_equal(mx.random.state[0], mx.random.key(0))
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def test_dora_on_floating_point_codes_trains_compiled():
    layer, x = make(bias=False), mx.random.normal((40, 32))
    layer.up_proj = DoRALinear.from_base(layer.up_proj.to_quantized(mode="mxfp8").freeze())
    layer.up_proj.lora_b += 0.01
    found = mx.compile(lambda x: gradients(ours, layer, x), inputs=layer.state)(x)
    assert_close(found, gradients(plain, layer, x), 1e-4)
