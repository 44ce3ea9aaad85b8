"""Make the head tile at the tests' sizes, on any device."""

import pytest

from swiglu_mlx.device import cpu
from swiglu_mlx.lm import logprobs, loss
from swiglu_mlx.lm.head import UNTILED

TILE = 24


@pytest.fixture(autouse=True)
def small_tiles(request, monkeypatch):
    logprobs._warn_once.cache_clear()
    if request.node.get_closest_marker("default_dispatch"):
        return
    monkeypatch.setattr(cpu, "MIN_HEAD_TILE_TOKENS", 8)  # which decide when to warn
    monkeypatch.setattr(logprobs, "GPU_TILE_TOKENS", 8)
    for module in (logprobs, loss):
        monkeypatch.setattr(
            module, "tile_tokens", lambda head, tokens, _: tokens if head is UNTILED else TILE
        )
