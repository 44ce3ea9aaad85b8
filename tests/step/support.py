import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.trainer import default_loss

from tests.support.compare import assert_close
from tests.support.tiny_models import VOCABULARY, adapted, build

PLENTY = 2**34  # a memory limit that tiny models never meet


class Bigram(nn.Module):
    """The smallest causal model, which is quick to compile. ``mix`` changes its hidden states."""

    def __init__(self, mix=None):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.mix = nn.Identity() if mix is None else mix
        self.head = nn.Linear(8, VOCABULARY)
        self.gain = 1.0

    def __call__(self, ids):
        return self.head(self.gain * self.mix(self.embed(ids)))


def stock(model, data):
    return nn.value_and_grad(model, default_loss)(model, *data)


def assert_matches_stock(step, model, data, tolerance=2e-5):
    found = step(*data)
    assert_close(found, stock(model, data), tolerance)


def half_adapted(blocks=4, dropout=0.0, **changes):
    return adapted(build(num_hidden_layers=blocks, **changes), dropout, blocks=blocks // 2)


def with_start(start=72, spans=((1, 120), (80, 100), (60, 111), (90, 95)), width=120):
    """Rows whose first tokens are the same, some of which count."""
    batch = mx.random.randint(0, VOCABULARY - 1, (len(spans), width + 1))
    batch[:, :start] = batch[0, :start]
    return batch, mx.array(spans)


def stock_logprobs(model, batch):
    losses = nn.losses.cross_entropy(model(batch[:, :-1]).astype(mx.float32), batch[:, 1:])
    return mx.pad(-losses, [(0, 0), (1, 0)])


def stock_weighted(model, batch, weights):
    count = (weights[:, 1:] != 0).sum()
    loss = nn.value_and_grad(model, lambda: -(weights * stock_logprobs(model, batch)).sum() / count)
    value, grads = loss()
    return (value, count), grads
