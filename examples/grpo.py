"""Group relative policy optimization on the step, which runs a prompt once for all its answers."""

import mlx.core as mx
import mlx.optimizers as optim
from mlx_lm.models import llama

from swiglu_mlx import lm_value_and_grad, patch

ANSWERS, PROMPT, ANSWER = 8, 96, 8

mx.random.seed(0)
model = llama.Model(  # or mlx_lm.load(...), and then model.train()
    llama.ModelArgs(
        model_type="llama",
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        rms_norm_eps=1e-5,
        vocab_size=100,
    )
)
patch(model)
step, optimizer = lm_value_and_grad(model), optim.Adam(learning_rate=1e-2)
prompt = mx.random.randint(0, 100, (1, PROMPT))

for i in range(10):
    batch = mx.repeat(prompt, ANSWERS, axis=0)
    for _ in range(ANSWER):  # mlx_lm.batch_generate samples much faster
        tokens = mx.random.categorical(model(batch)[:, -1])
        batch = mx.concatenate([batch, tokens[:, None].astype(batch.dtype)], axis=1)
    rewards = (batch[:, PROMPT:] < 50).mean(axis=1)  # this toy likes low token ids

    # With one update for each sample, a token's weight is just its answer's advantage.
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    _, grads = step(batch, weights=advantages[:, None] * (mx.arange(PROMPT + ANSWER) >= PROMPT))
    optimizer.update(model, grads)
    mx.eval(model.state, optimizer.state)
    print(f"step {i}  reward {rewards.mean().item():.3f}")
