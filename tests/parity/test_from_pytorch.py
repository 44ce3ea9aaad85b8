"""PyTorch's everyday calls, each beside its equivalent on the layer."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
import torch
from mlx.utils import tree_map

from reference import torch_mlp
from swiglu_mlx import SwiGLU
from tests.support.compare import assert_close

BATCHES = np.random.default_rng(0).normal(size=(3, 5, 8)).astype(np.float32)


@pytest.fixture
def theirs():
    torch.manual_seed(0)
    return torch_mlp.SwiGLU(8, 12, bias=True)


@pytest.fixture
def ours(theirs):
    return SwiGLU.from_state_dict(theirs.state_dict())


def our_grads(layer, batch):
    return nn.value_and_grad(layer, lambda x: layer(x).square().sum())(mx.array(batch))[1]


def their_grads(module, batch):
    module(torch.from_numpy(batch)).square().sum().backward()
    return {name: p.grad for name, p in module.named_parameters() if p.requires_grad}


def assert_like_torch(tree, tensors):
    assert_close(tree, {name: tensor.detach().numpy() for name, tensor in tensors.items()}, 1e-5)


def test_gradients_start_from_zero_without_zero_grad(ours, theirs):
    for batch in BATCHES:
        theirs.zero_grad()
        assert_like_torch(our_grads(ours, batch), their_grads(theirs, batch))


def test_adding_trees_accumulates_gradients(ours, theirs):
    total = tree_map(mx.zeros_like, ours.trainable_parameters())
    for batch in BATCHES:
        total = tree_map(mx.add, total, our_grads(ours, batch))
        accumulated = their_grads(theirs, batch)
    assert_like_torch(total, accumulated)


def test_backward_returns_what_pytorch_stores(ours, theirs):
    x = torch.tensor(BATCHES[0], requires_grad=True)
    theirs(x).backward(torch.from_numpy(BATCHES[1]))
    d_x, grads = ours.backward(mx.array(BATCHES[0]), mx.array(BATCHES[1]))
    assert_like_torch(
        {"x": d_x, **grads}, {"x": x.grad} | {n: p.grad for n, p in theirs.named_parameters()}
    )


def test_update_is_the_optimizers_step(ours, theirs):
    our_sgd, their_sgd = optim.SGD(0.05), torch.optim.SGD(theirs.parameters(), 0.05)
    for batch in BATCHES:
        our_sgd.update(ours, our_grads(ours, batch))
        their_sgd.zero_grad()
        their_grads(theirs, batch)
        their_sgd.step()
    assert_like_torch(ours.parameters(), dict(theirs.named_parameters()))


def stream_of(array):
    """A thread refuses the work of another thread's stream, and names that stream."""
    with ThreadPoolExecutor(1) as pool:
        return str(pool.submit(mx.eval, array).exception())


def test_a_stream_picks_where_the_work_runs_and_nothing_moves(ours, theirs):
    weight, x = ours.gate_proj.weight, mx.array(BATCHES[0])
    mx.eval(ours.parameters())
    usual = stream_of(ours(x))
    with mx.stream(mx.new_stream(mx.cpu)):  # not the default stream, even without a GPU
        assert stream_of(ours(x)) == stream_of(x + 1) != usual
        out = ours(x)
    assert_like_torch({"out": out}, {"out": theirs.to("cpu")(torch.from_numpy(BATCHES[0]))})
    assert ours.gate_proj.weight is weight


def test_set_dtype_rounds_as_to_does(ours, theirs):
    ours.set_dtype(mx.bfloat16)
    assert ours.up_proj.weight.dtype == mx.bfloat16
    assert ours.up_proj.weight.tolist() == theirs.to(torch.bfloat16).up_proj.weight.tolist()


def test_eval_changes_neither_outputs_nor_gradients(ours, theirs):
    assert ours.training
    expected = their_grads(theirs, BATCHES[0])
    out = theirs(torch.from_numpy(BATCHES[0]))
    for switch, training in ((ours.eval, False), (ours.train, True)):
        switch()
        assert ours.training is ours.up_proj.training is training
        assert_like_torch({"out": ours(mx.array(BATCHES[0]))}, {"out": out})
        assert_like_torch(our_grads(ours, BATCHES[0]), expected)


def test_flattened_parameters_are_the_named_parameters(ours, theirs):
    assert_like_torch(ours.parameters(), dict(theirs.named_parameters()))
    assert ours.num_parameters() == sum(p.numel() for p in theirs.parameters())


def test_freeze_is_requires_grad_false(ours, theirs):
    ours.up_proj.freeze()
    theirs.up_proj.requires_grad_(False)
    assert_like_torch(our_grads(ours, BATCHES[0]), their_grads(theirs, BATCHES[0]))
