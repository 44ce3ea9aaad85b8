import warnings

import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def no_refusals():
    """A step that falls back to whole batches would pass most tests and prove nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "For .* lm_value_and_grad")
        yield


@pytest.fixture
def compiling(uncompiled):
    mx.enable_compile()
