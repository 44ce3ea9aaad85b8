import mlx.core as mx
import pytest

from swiglu_mlx.core import mlp


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


@pytest.fixture(autouse=True)
def lean_at_any_size(request, monkeypatch):
    """Most tests are tiny, and would otherwise get plain autodiff and prove nothing."""
    if not request.node.get_closest_marker("default_dispatch"):
        monkeypatch.setattr(mlp, "SMALL_INPUT", 0)
