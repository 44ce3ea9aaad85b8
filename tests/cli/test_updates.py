"""The optimizer's updates: MLX's own in float32, and with no step lost in half precision."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten, tree_map

from swiglu_mlx.cli import updates
from swiglu_mlx.cli.updates import Updater, rounded
from tests.support.compare import assert_close

HALF = [mx.bfloat16, mx.float16]


def layers(dtype=mx.float32, count=2, width=64):
    mx.random.seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
    model.set_dtype(dtype)
    return model


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.Muon, optim.SGD, optim.Adafactor])
def test_float32_updates_are_those_of_mlx(kind, monkeypatch):
    monkeypatch.setattr(updates, "ELEMENTS_AT_ONCE", 5000)
    ours, theirs, rate = layers(), layers(), optim.linear_schedule(1e-2, 1e-3, 3)
    updater, optimizer = Updater(ours, kind(rate)), kind(rate)
    for number in range(3):
        grads = tree_map(lambda weight: mx.random.normal(weight.shape), theirs.parameters())
        updater.update(dict(tree_flatten(grads)), 1.0, number)
        optimizer.update(theirs, grads)
    assert_close(ours.parameters(), theirs.parameters())


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("dtype", HALF)
def test_rounding_gives_a_neighbour_and_keeps_the_mean(dtype):
    eps = mx.finfo(dtype).eps
    smallest = (0, 2**-24) if dtype == mx.float16 else (2**-100, 2**-100 * eps)
    for low, gap in [(1, eps), (1 - eps / 2, eps / 2), (-2, eps), smallest]:
        for share in (0, 0.1, 0.9):
            found = rounded(mx.full((256, 256), low + share * gap), dtype, mx.random.key(0))
            assert found.dtype == dtype
            assert ((found == low) | (found == low + gap)).all()
            assert (found != low).mean().item() == pytest.approx(share, abs=0.01)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("dtype", HALF)
def test_small_steps_and_small_gradients_move_half_precision_as_they_do_float32(dtype):
    def moved(dtype):
        model = nn.Linear(64, 64, bias=False)
        model.weight = mx.ones((64, 64), dtype)
        updater = Updater(model, optim.Adam(1e-4, betas=[0.9, 0.999]))
        for number in range(100):
            size = 2**-10 if number < 10 else 2**-14  # so that the moments must decay
            updater.update({"weight": mx.full((64, 64), size, dtype)}, 1.0, number)
        moments = updater.state()["optimizer"]["moments"]["weight"]
        assert moments["m"].itemsize == moments["v"].itemsize == dtype.size
        return (1 - model.weight.astype(mx.float32)).mean().item()

    assert moved(dtype) == pytest.approx(moved(mx.float32), rel=0.03)


def test_a_compiled_update_follows_the_schedule():
    model = nn.Linear(1, 1, bias=False)
    model.weight = mx.zeros((1, 1), mx.bfloat16)
    updater = Updater(model, optim.SGD(optim.step_decay(1.0, 0.5, 1)))
    for number, expected in enumerate([-1, -1.5, -1.75]):
        updater.update({"weight": mx.ones((1, 1), mx.bfloat16)}, 1.0, number)
        assert (model.weight.dtype, model.weight.item()) == (mx.bfloat16, expected)


@pytest.mark.usefixtures("uncompiled")
def test_an_update_never_holds_all_of_the_lazy_gradients(monkeypatch):
    monkeypatch.setattr(updates, "ELEMENTS_AT_ONCE", 64 * 65)
    model, x = layers(mx.bfloat16, count=96), mx.ones((1, 64), mx.bfloat16)
    updater = Updater(model, optim.Adam(1e-3))
    for number in range(2):  # the first makes the moments
        grads = dict(tree_flatten(nn.value_and_grad(model, lambda: model(x).sum())()[1]))
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        updater.update(grads, 1.0, number)
    assert mx.get_peak_memory() - before < sum(w.nbytes for w in updater.weights().values()) / 2
