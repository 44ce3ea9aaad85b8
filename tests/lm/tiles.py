"""Make the head tile at the tests' sizes, on any device."""

import pytest

from swiglu_mlx import device
from swiglu_mlx.lm import logprobs, loss
from swiglu_mlx.lm.head import UNTILED

TILE = 24


@pytest.fixture(autouse=True)
def small_tiles(request, monkeypatch):
    logprobs._warn_once.cache_clear()
    if request.node.get_closest_marker("default_dispatch"):
        return
    traits = device.traits
    # This decides when to warn.
    monkeypatch.setattr(device, "traits", lambda: traits()._replace(min_head_tile_tokens=8))
    for module in (logprobs, loss):
        monkeypatch.setattr(
            module, "tile_tokens", lambda head, tokens, _: tokens if head is UNTILED else TILE
        )
