"""The pacing of CPU matmuls, which otherwise starts only at sizes too large for most tests."""

import mlx.core as mx
import pytest

from swiglu_mlx.backend import cpu
from tests.layer.test_transforms import TRANSFORMS, nested
from tests.support.compare import assert_close
from tests.support.layers import MODES, make, ours, plain


@pytest.fixture(autouse=True)
def on_the_cpu_at_any_size(monkeypatch):
    monkeypatch.setattr(cpu, "MIN_PRODUCTS_TO_PACE", 0)
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_see_through_the_pacing(transform, mode):
    layer, x = make(**mode), mx.random.normal((6, 32))
    assert_close(nested([transform], ours, layer, x), nested([transform], plain, layer, x), 2e-4)
