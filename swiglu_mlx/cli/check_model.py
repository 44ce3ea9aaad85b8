"""Compare one LoRA step of an mlx-lm model as mlx-lm runs it and as ``swiglu-mlx lora`` does."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

from ..lm.patch import patch
from ..step import lm_value_and_grad
from ..transforms.autodiff import is_floating
from ..transforms.trees import arrays_in
from .measure import cost, relative_error
from .process import may_use_tf32, without_tf32
from .stock import load_model, rebound

LORA = {"rank": 8, "scale": 20.0, "dropout": 0.0}
ADAPTED_BLOCKS = 16
ROW_LENGTHS = (0.5, 1.0, 0.375, 0.75)  # as shares of the longest
TEXT = (
    "The river rose in the night, and by morning the lower fields were under water. We moved the "
    "sheep to the hill, counted them twice, and found 41 where there should have been 42. "
)
# Two correct runs round differently, and a deep model amplifies that. For the loss and gradients:
TOLERANCES = {"float32": (1e-4, 1e-3), "float16": (5e-3, 0.05), "bfloat16": (0.03, 0.2)}


def compare(name: str, tokens: int, checkpoint: bool) -> dict[str, Any]:
    results = without_tf32(_run_both, name, tokens, checkpoint)  # its errors would hide ours
    if may_use_tf32():  # but training would use it, so time that
        results["steps"] = _run_both(name, tokens, checkpoint)["steps"]
    return results


def _run_both(name: str, tokens: int, checkpoint: bool) -> dict[str, Any]:
    model, tokenizer = load_model(name)
    floats = filter(is_floating, arrays_in(model))
    dtype = str(max(floats, key=lambda array: array.size).dtype).removeprefix("mlx.core.")
    _add_adapters(model)
    batch, lengths = _uneven_batch(tokenizer.encode(TEXT), tokens)

    block_class = type(model.layers[0])
    with rebound(block_class, __call__=block_class.__call__):  # mlx-lm would change it for good
        if checkpoint:
            grad_checkpoint(model.layers[0])
        before, expected = _measure("mlx-lm", _stock_step(model), batch, lengths)
    report = patch(model, recompute=checkpoint)
    step = lm_value_and_grad(model, checkpoint=checkpoint)
    after, found = _measure("swiglu-mlx", step, batch, lengths)

    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return {
        "model": name,
        "dtype": dtype,
        "grad_checkpoint": checkpoint,
        "batch": list(batch[:, 1:].shape),
        "row_tokens": lengths[:, 1].tolist(),
        "patch": asdict(report),
        "patch_summary": str(report),
        "steps": [before, after],
        "loss_error": errors[0],
        "gradient_error": errors[1],
        "ok": all(error <= most for error, most in zip(errors, TOLERANCES[dtype], strict=True)),
    }


def _add_adapters(model: nn.Module) -> None:
    mx.random.seed(0)
    model.freeze()
    linear_to_lora_layers(model, min(ADAPTED_BLOCKS, len(model.layers)), LORA)
    for module in model.modules():
        if "lora_b" in module:  # at zero, it would leave lora_a with no gradient to compare
            module.lora_b = 1e-4 * mx.random.normal(module.lora_b.shape)
    mx.eval(model.train().state)


def _uneven_batch(ids: list[int], tokens: int) -> tuple[mx.array, mx.array]:
    """Padded rows of text, and the first and last position that counts in each."""
    rows, width = len(ROW_LENGTHS), tokens // len(ROW_LENGTHS)
    text = mx.array(ids)[mx.arange(rows * (width + 1)) % len(ids)].reshape(rows, -1)
    last = mx.array([[round(share * width)] for share in ROW_LENGTHS])
    batch = mx.where(mx.arange(width + 1) <= last, text, 0)
    return batch, mx.concatenate([last // 4 + 1, last], axis=1)


def _stock_step(model: nn.Module) -> Callable[..., Any]:
    """The step of mlx-lm's trainer, without the update."""
    state = [model.state, mx.random.state]
    value_and_grad = nn.value_and_grad(model, default_loss)
    return mx.compile(lambda *data: value_and_grad(model, *data), inputs=state, outputs=state)


def _measure(
    name: str, step: Callable[..., Any], batch: mx.array, lengths: mx.array
) -> tuple[dict[str, Any], tuple[mx.array, Any]]:
    """The cost of a step once it has been compiled, and its loss and gradients."""
    print(f"Running two steps with {name}...", file=sys.stderr, flush=True)
    (value, _), grads = step(batch, lengths)
    mx.eval(value, grads)
    row = {"run": name, "loss": float(value), **cost(partial(step, batch, lengths))}
    return row, (value, grads)
