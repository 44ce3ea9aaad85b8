"""Direct preference optimization, with the logits of only one tile of tokens alive at a time."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm.models import llama

from swiglu_mlx import patch, token_logprobs

BETA, PROMPT_TOKENS = 0.1, 16

mx.random.seed(0)
model = llama.Model(  # or mlx_lm.load(...)
    llama.ModelArgs(
        model_type="llama",
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        rms_norm_eps=1e-5,
        vocab_size=500,
    )
)
patch(model)

# Four prompts, each with a chosen answer and a rejected one.
prompts = mx.random.randint(0, 500, (4, PROMPT_TOKENS))
answers = mx.random.randint(0, 500, (8, 33))
ids = mx.concatenate([mx.tile(prompts, (2, 1)), answers], axis=1)
targets = mx.where(mx.arange(1, ids.shape[1]) < PROMPT_TOKENS, -100, ids[:, 1:])


def preference() -> mx.array:
    """How much likelier each chosen answer is than its rejected one, in log-probability."""
    hidden = model.model(ids[:, :-1])
    head = model.model.embed_tokens  # or model.lm_head, if the embeddings are not tied
    chosen, rejected = token_logprobs(head, hidden, targets).sum(-1).split(2)
    return chosen - rejected


reference = preference()
mx.eval(reference)
optimizer = optim.Adam(learning_rate=3e-3)
step = nn.value_and_grad(model, lambda: -nn.log_sigmoid(BETA * (preference() - reference)).mean())

for i in range(6):
    loss, grads = step()
    optimizer.update(model, grads)
    mx.eval(loss, model.state, optimizer.state)
    print(f"step {i}  loss {loss.item():.4f}")
