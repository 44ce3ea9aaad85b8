"""Direct preference optimization on the step, which runs each prompt once for both its answers."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm.models import llama

from swiglu_mlx import lm_value_and_grad, patch

BETA, PROMPT, ANSWER = 0.1, 320, 32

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
step, optimizer = lm_value_and_grad(model), optim.Adam(learning_rate=3e-3)

# Four prompts with their chosen answers, then the same four with their rejected ones.
prompts = mx.tile(mx.random.randint(0, 100, (4, PROMPT)), (2, 1))
batch = mx.concatenate([prompts, mx.random.randint(0, 100, (8, ANSWER))], axis=1)
is_answer = mx.broadcast_to(mx.arange(PROMPT + ANSWER) >= PROMPT, batch.shape)
reference = step.logprobs(batch, weights=is_answer)


def dpo_loss(logprobs: mx.array) -> mx.array:
    chosen, rejected = (logprobs - reference).sum(-1).split(2)
    return -nn.log_sigmoid(BETA * (chosen - rejected)).mean()


for i in range(6):
    loss, slopes = mx.value_and_grad(dpo_loss)(step.logprobs(batch, weights=is_answer))
    # The chain rule. The step takes the mean of weight * -logprob, over the tokens that count.
    weights = -slopes * is_answer
    _, grads = step(batch, weights=weights * (weights != 0).sum())
    optimizer.update(model, grads)
    mx.eval(model.state, optimizer.state)
    print(f"step {i}  loss {loss.item():.4f}")
