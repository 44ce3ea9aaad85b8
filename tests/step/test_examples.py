import runpy
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from tests.step.support import stock_logprobs
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.default_dispatch


def run_example(name, capsys):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))
    assert names["step"].positions_shared
    return names, [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def test_dpo_learns_the_preference_with_the_gradient_of_its_loss(capsys):
    names, losses = run_example("dpo.py", capsys)
    assert losses[0] == pytest.approx(0.693, abs=1e-3)  # log 2, as it starts at the reference
    assert losses[-1] < losses[0] / 5

    model, step, batch, is_answer = map(names.get, ("model", "step", "batch", "is_answer"))
    loss = names["dpo_loss"]
    weights = -mx.grad(loss)(step.logprobs(batch, weights=is_answer)) * is_answer
    plain = nn.value_and_grad(model, lambda: loss(stock_logprobs(model, batch) * is_answer))
    assert_close(step(batch, weights=weights * (weights != 0).sum())[1], plain()[1], 1e-3)


def test_grpo_raises_the_reward(capsys):
    _, rewards = run_example("grpo.py", capsys)
    assert rewards[-1] > rewards[0] + 0.2
