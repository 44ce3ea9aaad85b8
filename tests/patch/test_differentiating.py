"""The route that the step takes: lean in any mode, in small graphs, with shared proofs."""

from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import patch
from swiglu_mlx.settings import differentiating
from tests.support import tiny_models
from tests.support.compare import assert_close
from tests.support.host_gpu import host_gpu
from tests.support.layers import MODES, gradients, make, ours
from tests.support.mlps import MLP, falls_back, held_bytes, results, tokens, with_call
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_eval_mode_holds_as_little_as_training_and_has_no_dropout():
    model, (ids, _) = tiny_models.adapted(tiny_models.build(), dropout=0.5), tiny_models.batch()
    expected, stock = results(model.eval(), ids), held_bytes(model.layers[0].mlp, tokens(64, 32))
    patch(model)
    with differentiating():
        assert_close(results(model, ids), expected)
        assert held_bytes(model.layers[0].mlp, tokens(64, 32)) < 0.7 * stock


@pytest.mark.parametrize("route", [nullcontext, host_gpu], ids=["this device", "GPU route"])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("kind", ["dense", "qlora", "dora"])
def test_the_gradients_are_those_of_the_usual_route(kind, mode, route):
    layer, x = make(kind, dtype=mx.bfloat16, **mode), tokens(dtype=mx.bfloat16) / 8
    with route():
        expected = gradients(ours, layer, x)
        with differentiating():
            assert_close(gradients(ours, layer, x), expected, 0)


NOW = {"scale": 1}


@pytest.mark.parametrize("outside", [False, True])
def test_a_block_that_differs_does_not_share_the_proof_of_the_first(outside, monkeypatch):
    scale_of = (lambda _: NOW["scale"]) if outside else (lambda self: self.scale)

    def call(self, x):
        out = MLP.__call__(self, x)
        return out if scale_of(self) == 1 else scale_of(self) * out

    first = with_call(call, scale=1)
    second = type(first)(scale=1)
    patch(nn.Sequential(first, second), strict=True)
    with differentiating():
        first(tokens())
        if not outside:
            second.scale = 2
        else:
            monkeypatch.setitem(NOW, "scale", 2)
        with falls_back("does more after"):
            assert_close(second(tokens()), 2 * MLP.__call__(second, tokens()))
