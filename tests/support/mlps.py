"""Small gated MLPs and models, and ways to compare one before and after ``patch``."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from swiglu_mlx import gate, patch
from swiglu_mlx.cli import measure
from swiglu_mlx.core import backward
from swiglu_mlx.transforms.calls import as_original

DIMS, HIDDEN = 32, 96


class MLP(nn.Module):
    """``down(body(self, gate, up))``, with names that give no hint of the roles."""

    def __init__(self, body=None, **attributes):
        super().__init__()
        self.c = nn.Linear(HIDDEN, DIMS)
        self.b = nn.Linear(DIMS, HIDDEN)
        self.a = nn.Linear(DIMS, HIDDEN)
        self.body = body or silu_gate
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x):
        up = self.a(x)
        return self.c(self.body(self, self.b(x), up))


def silu_gate(_, g, up):
    return nn.silu(g) * up


def with_call(call, **attributes):
    """An ``MLP`` of a new class, whose ``__call__`` is ``call``."""
    return type("Custom", (MLP,), {"__call__": call})(**attributes)


def tiny_llama(layers=2):
    llama = pytest.importorskip("mlx_lm.models.llama")
    return llama.Model(llama.ModelArgs("llama", DIMS, layers, HIDDEN, 2, 1e-5, 50))


def tokens(*shape, dtype=mx.float32):
    """Large enough to reach the clamps that models use."""
    return (8 * mx.random.normal(shape or (2, 5, DIMS), key=mx.random.key(1))).astype(dtype)


def results(module, x, *args, **kwargs):
    """The output, and the gradients of a floating ``x`` and of the parameters, by name."""
    inputs = {"x": x} if mx.issubdtype(x.dtype, mx.floating) else {}
    params = module.trainable_parameters()

    def loss(params, inputs):
        out = module.update(params)(inputs.get("x", x), *args, **kwargs)
        return (out * mx.random.normal(out.shape, key=mx.random.key(2))).sum(), out

    (_, out), grads = mx.value_and_grad(loss, argnums=(0, 1))(params, inputs)
    module.update(params)
    found = {"out": out, **dict(tree_flatten(grads))}
    mx.eval(found)
    return found


def held_bytes(module, x):
    """The memory that a forward pass leaves for the backward pass."""
    mx.eval(module.parameters(), x)
    params = module.trainable_parameters()
    step = mx.value_and_grad(lambda params, x: module.update(params)(x).sum(), argnums=(0, 1))
    held = measure.held_bytes(lambda: step(params, x))
    module.update(params)
    return held


def falls_back(reason=""):
    return pytest.warns(UserWarning, match=f"runs its original code, as .*{reason}")


def reason_for_skipping(mlp):
    kind = type(mlp)
    with pytest.warns(UserWarning, match="Nothing was patched"):
        report = patch(mlp)
    assert type(mlp) is kind
    return report.skipped[""]


def as_stock(mlp, *args, **kwargs):
    """``results`` for the original class of a patched module."""
    return results(as_original(mlp), *args, **kwargs)


@pytest.fixture
def backwards(monkeypatch):
    """The name of the activation, for each run of the lean backward pass."""
    runs, original = [], backward.gate_backward

    def counted(activation, *arrays):
        runs.append(activation.name)
        return original(activation, *arrays)

    for module in (backward, gate):
        monkeypatch.setattr(module, "gate_backward", counted)
    return runs


@pytest.fixture(autouse=True)
def uncompiled():
    """Each compiled activation would cost a run of the C++ compiler on a CPU."""
    mx.disable_compile()
    yield
    mx.enable_compile()
