import gc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from tests.support.layers import MODES, gradients, make, ours


@pytest.mark.parametrize("mode", [{}, {"recompute": True, "tile_tokens": 32}], ids=MODES)
def test_memory_stays_flat_over_a_thousand_steps_of_varying_length(mode):
    layer, optimizer = make(("lora", "dense", "qlora"), dropout=0.1, **mode), optim.SGD(1e-3)
    step = nn.value_and_grad(layer, lambda x: mx.square(layer(x)).mean())

    def train(steps):
        for i in range(steps):
            optimizer.update(layer, step(mx.random.normal((1 + i * 7 % 50, 32)))[1])
            mx.eval(layer.parameters(), mx.random.state)
        mx.synchronize()
        memory = mx.get_active_memory()
        gc.collect()
        return memory, len(gc.get_objects())

    gc.collect()
    gc.disable()  # a cycle would keep arrays alive until the collector happens to run
    try:
        (memory, objects), (later_memory, later_objects) = train(50), train(1000)
    finally:
        gc.enable()
    assert later_memory <= memory + 2**15
    assert later_objects <= objects + 100


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_threads_get_the_gradients_of_their_own_inputs_and_masks(mode):
    def work(seed):
        mx.random.seed(seed)
        layer = make("lora", dropout=0.2, **mode)
        for tokens in range(1, 20):
            found = gradients(ours, layer, mx.random.normal((tokens, 32)))
            flat = np.concatenate([np.array(leaf).ravel() for _, leaf in tree_flatten(found)])
        return flat

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(8)))
    for seed, result in enumerate(found):
        np.testing.assert_allclose(result, work(seed), rtol=1e-5, atol=1e-6)


def test_threads_can_share_one_layer():
    layer, xs = make("qlora"), list(mx.random.normal((8, 40, 32)))
    mx.eval(xs)

    def work(x):
        return [np.array(layer.backward(x, x)[1]["up_proj"]["lora_b"]) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, xs))
    np.testing.assert_allclose(found, [work(x) for x in xs], rtol=1e-5, atol=1e-6)


def test_an_unevaluated_update_in_place_leaks_nothing():
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    layer = make(dims=256, hidden=256, recompute=True).freeze()
    layer.up_proj.weight -= layer(mx.ones((4, 256))).sum()
    del layer
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() < before + 2**16
