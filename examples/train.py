"""A compiled training loop: one SwiGLU layer learns to imitate another."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from swiglu_mlx import SwiGLU

teacher = SwiGLU(64, key=mx.random.key(0)).eval()
model = SwiGLU(64, key=mx.random.key(1))
optimizer = optim.Adam(learning_rate=3e-3)
loss_and_grads = nn.value_and_grad(model, lambda x, y: nn.losses.mse_loss(model(x), y))
state = [model.state, optimizer.state]


@partial(mx.compile, inputs=state, outputs=state)
def step(x: mx.array, y: mx.array) -> mx.array:
    loss, grads = loss_and_grads(x, y)
    optimizer.update(model, grads)
    return loss


for i in range(201):
    x = mx.random.normal((1024, 64))
    loss = step(x, teacher(x))
    mx.eval(loss, state)
    if i % 50 == 0:
        print(f"step {i:3}  loss {loss.item():.5f}")
