"""The CPU's tuning, which otherwise starts only at sizes too large for most tests."""

import mlx.core as mx
import numpy as np
import pytest

from swiglu_mlx import device
from swiglu_mlx.cli.measure import peak_bytes
from swiglu_mlx.core.matmul import matmul
from swiglu_mlx.device import cpu
from swiglu_mlx.transforms.switches import exportable
from tests.layer.test_transforms import TRANSFORMS, nested
from tests.support.compare import assert_close
from tests.support.layers import MODES, gradients, make, ours, plain, primitives


@pytest.fixture(autouse=True)
def on_the_cpu_at_any_size(monkeypatch):
    monkeypatch.setattr(cpu, "MIN_PRODUCTS_TO_PACE", 0)
    monkeypatch.setattr(device, "MIN_SIZE_FOR_TABLE", 1)
    monkeypatch.setattr(device, "MIN_EVAL_TOKENS", 1)
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("mode", [*MODES, "eval"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_see_through_the_pacing_and_the_table(transform, mode):
    layer = make("lora").eval() if mode == "eval" else make(**MODES[mode])
    x = mx.random.normal((6, 32))
    assert_close(nested([transform], ours, layer, x), nested([transform], plain, layer, x), 2e-4)


def test_pacing_keeps_mlx_from_allocating_far_ahead():
    x = mx.eye(512)
    mx.eval(x)

    def chain():  # without pacing, some 20 of these results are allocated at once
        y = x
        for _ in range(24):
            y = matmul(y, x, None)
        return y

    assert peak_bytes(chain) <= 8 * x.nbytes


def test_the_table_gives_the_sigmoid_to_float32_precision():
    x = np.linspace(-87, 100, 400_001, dtype=np.float32)
    found = cpu.sigmoid(mx.array(x))
    assert "GatherAxis" in primitives(found)
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-x.astype(np.float64))), rtol=5e-7)
    edges = mx.array([-np.inf, -3e38, -200, 200, 3e38, np.inf, np.nan])
    np.testing.assert_array_equal(cpu.sigmoid(edges), [0, 0, 0, 1, 1, 1, np.nan])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_exportable_table_has_the_sigmoids_derivatives(order):
    def derivative(fn):
        for _ in range(order):
            fn = mx.grad(lambda x, fn=fn: fn(x).sum())
        return fn(mx.array([-1e5, -100, -2.3, 0, 0.7, 100, 1e5]))

    with exportable():
        assert_close(derivative(cpu.sigmoid), derivative(mx.sigmoid))


def test_eval_mode_differentiates_quantized_scales():
    layer, x = make("quantized").eval(), mx.random.normal((40, 32))
    layer.unfreeze(keys=["scales", "biases"])
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))
