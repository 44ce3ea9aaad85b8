"""Checks that do not rest on the references' backward passes, and proof that parity can fail."""

import json
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
import torch
from mlx.utils import tree_unflatten

from swiglu_mlx import SwiGLU
from swiglu_mlx.core.projections import Dense
from swiglu_mlx.gate import ACTIVATIONS, kernels
from tests.support.compare import assert_close, to_numpy
from tests.support.layers import MODES
from tests.support.parity import (
    PROJECTIONS,
    assert_parity,
    each_activation,
    each_mode,
    each_route,
    flat,
    inputs,
    make_layer,
    mlx_results,
    numpy_results,
    on,
    torch_results,
    torch_twin,
)


@each_mode
@each_activation
@pytest.mark.parametrize("rank", [None, 3])
def test_gradients_match_finite_differences(rank, activation, mode):
    rng, step = np.random.default_rng(2), 1e-6
    with on("cpu"):
        mlp = make_layer(6, 11, mx.float64, True, rank=rank, activation=activation, **MODES[mode])
        x, d_out = inputs((10, 6), mx.float64, scale=4)
        grads = mlx_results(mlp, x, d_out)
        holder = {"x": x}
        leaves = {"d_x": (holder, "x")} | {
            f"{name}.{leaf}": (mlp[name], leaf)
            for name in PROJECTIONS
            for leaf in (("lora_a", "lora_b") if rank else ("weight", "bias"))
        }
        for name, (owner, leaf) in leaves.items():
            value, direction = owner[leaf], rng.standard_normal(owner[leaf].shape)
            losses = []
            for signed in (step, -step):
                owner[leaf] = value + mx.array(signed * direction, mx.float64)
                losses.append(to_numpy(mlp(holder["x"]) * d_out).sum())
            owner[leaf] = value
            slope = (losses[0] - losses[1]) / (2 * step)
            assert (grads[name] * direction).sum() == pytest.approx(slope, rel=1e-6), name


@pytest.mark.parametrize("results", [mlx_results, numpy_results, torch_results])
@each_route
def test_a_pass_recorded_from_deepj_is_reproduced(route, results):
    record = json.loads(
        (Path(__file__).parents[1] / "data").joinpath("deepj_layer.json").read_text()
    )
    names = [f"{name}.{leaf}" for name in PROJECTIONS for leaf in ("weight", "bias")]

    def named(matrices):  # DeepJ's weights are (inputs, outputs), and its biases one row
        return {name: np.array(m).T.squeeze() for name, m in zip(names, matrices, strict=True)}

    expected = {key: np.array(record[key]) for key in ("out", "d_x")} | named(record["gradients"])
    with on(route):
        params = [(name, mx.array(value)) for name, value in named(record["parameters"]).items()]
        mlp = SwiGLU(4, 6, bias=True).update(tree_unflatten(params))
        assert_close(results(mlp, mx.array(record["x"]), mx.array(record["d_out"])), expected, 1e-5)


@pytest.mark.parametrize(("rank", "mode"), [(None, "recompute"), (4, "default")])
@each_route
def test_fifty_adamw_steps_stay_in_lockstep_with_pytorch(route, rank, mode):
    with on(route):
        mlp = make_layer(16, 40, mx.float32, True, rank=rank, **MODES[mode])
        x, target = inputs((7, 16), mx.float32)
        twin = torch_twin(mlp)
        ours = optim.AdamW(1e-2, weight_decay=0.1, bias_correction=True)
        theirs = torch.optim.AdamW(twin.parameters(), 1e-2, weight_decay=0.1)
        loss_and_grads = nn.value_and_grad(mlp, lambda: nn.losses.mse_loss(mlp(x), target))
        twin_x, twin_target = torch.tensor(to_numpy(x)), torch.tensor(to_numpy(target))
        losses = []
        for _ in range(50):
            loss, grads = loss_and_grads()
            ours.update(mlp, grads)
            mx.eval(loss, mlp.parameters(), ours.state)
            theirs.zero_grad()
            twin_loss = torch.nn.functional.mse_loss(twin(twin_x), twin_target)
            twin_loss.backward()
            theirs.step()
            losses.append(loss.item())
            assert losses[-1] == pytest.approx(twin_loss.item(), rel=1e-3)
        assert losses[-1] < losses[0] / 4
        expected = {name: value.detach().numpy() for name, value in twin.named_parameters()}
        assert_close(flat(mlp.parameters()), expected, 1e-3)


def assert_mutant_is_caught(route, mutate):
    with on(route):
        mlp = make_layer(24, 41, mx.float32, True)
        assert_parity(mlp, *inputs((13, 24), mx.float32))
        mutate()
        with pytest.raises(AssertionError, match="is off by"):
            assert_parity(mlp, *inputs((13, 24), mx.float32))


SILU = ACTIVATIONS["silu"]
GATE_MUTANTS = {
    "product squared": lambda g, u: (SILU.ops(g, u)[0] ** 2, *SILU.ops(g, u)[1:]),
    "derivative term dropped": lambda g, u: (
        SILU.ops(g, u)[0],
        mx.sigmoid(g) * u,
        SILU.ops(g, u)[2],
    ),
    "gate and up swapped": lambda g, u: SILU.ops(u, g),
}
KERNEL_MUTANTS = {
    "product squared": ("h = value * u", "h = value * u * value * u"),
    "derivative term dropped": (" + value * (1.0f - s)", ""),
}


@pytest.mark.parametrize("mutant", GATE_MUTANTS)
def test_parity_fails_for_a_wrong_gate(mutant, monkeypatch):
    wrong = replace(SILU, ops=GATE_MUTANTS[mutant])
    assert_mutant_is_caught("cpu", lambda: monkeypatch.setitem(ACTIVATIONS, "silu", wrong))


@pytest.mark.parametrize("mutant", KERNEL_MUTANTS)
def test_parity_fails_for_a_wrong_kernel(mutant, monkeypatch):
    def mutate():
        wrong = replace(SILU, kernel=SILU.kernel.replace(*KERNEL_MUTANTS[mutant]))
        monkeypatch.setitem(ACTIVATIONS, "silu", wrong)
        monkeypatch.setattr(kernels, "passes_trial", lambda *_: True)

    assert_mutant_is_caught("host-metal", mutate)


def test_parity_fails_if_a_bias_is_ignored(monkeypatch):
    forward = Dense.forward

    def without_bias(self, *args, **kwargs):
        return forward(self._replace(bias=None), *args, **kwargs)

    assert_mutant_is_caught("cpu", lambda: monkeypatch.setattr(Dense, "forward", without_bias))
