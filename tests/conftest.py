import os

import mlx.core as mx
import pytest

from swiglu_mlx.core import mlp

# TF32 would fail float32 parity. MLX reads this at its first GPU matmul. Benchmarks leave it alone.
os.environ["MLX_ENABLE_TF32"] = "0"


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


@pytest.fixture(autouse=True)
def lean_at_any_size(request, monkeypatch):
    """Most tests are tiny, and would otherwise get plain autodiff and prove nothing."""
    if not request.node.get_closest_marker("default_dispatch"):
        monkeypatch.setattr(mlp, "SMALL_INPUT", 0)
