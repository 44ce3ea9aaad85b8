"""The CPU's tricks, which otherwise start only at sizes too large for most tests."""

import mlx.core as mx
import numpy as np
import pytest

from swiglu_mlx import matmul
from swiglu_mlx.gate import ops
from tests.layers import MODES, assert_close, make, ours, plain
from tests.test_transforms import TRANSFORMS, nested


@pytest.fixture(autouse=True)
def on_the_cpu_at_any_size(monkeypatch):
    monkeypatch.setattr(ops, "MIN_POLYNOMIAL_SIZE", 0)
    monkeypatch.setattr(matmul, "MIN_PRODUCTS_TO_PACE", 0)
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("form", [lambda f: f, mx.compile], ids=["eager", "compiled"])
def test_the_polynomial_sigmoid_is_accurate_into_the_tail(form):
    x = np.linspace(-85, 85, 200_001, dtype=np.float32)
    sigmoid = form(ops._cheap_sigmoid)
    error = np.abs(np.array(sigmoid(mx.array(x))) * (1 + np.exp(-x.astype(np.float64))) - 1)
    assert (error <= 3e-7 + 1e-7 * np.maximum(-x, 0)).all()  # as if x were off by one rounding
    limits = sigmoid(mx.array([-np.inf, -3e38, -100, 100, 3e38, np.inf, np.nan]))
    np.testing.assert_array_equal(limits, [0, 0, 0, 1, 1, 1, np.nan])


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_see_through_the_polynomial_and_the_pacing(transform, mode):
    layer, x = make(**mode), mx.random.normal((6, 32))
    assert_close(nested([transform], ours, layer, x), nested([transform], plain, layer, x), 2e-4)
