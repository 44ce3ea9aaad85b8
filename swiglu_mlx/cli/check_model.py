"""Find what rows an mlx-lm model can train on, and compare one LoRA step with mlx-lm's."""

import gc
import operator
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
from ..step.planning.memory import Curve, Footprint
from ..step.probes import queueing_up_to, settled_bytes
from ..transforms.autodiff import is_floating
from ..transforms.trees import arrays_in
from .measure import LEAST_TOKENS, cost, peak_bytes, relative_error
from .memory import bytes_in, cache_within, step_for_forecasts
from .process import may_use_tf32, without_tf32
from .stock import load_model, rebound

LORA = {"rank": 8, "scale": 20.0, "dropout": 0.0}
ADAPTED_BLOCKS = 16
LONGEST_ROW = 2**17  # unless the tokenizer allows less
NO_ROOM = {"not_compared": "its step might not fit", "ok": True}
ROW_LENGTHS = (0.5, 1.0, 0.375, 0.75)  # as shares of the longest
TEXT = (
    "The river rose in the night, and by morning the lower fields were under water. We moved the "
    "sheep to the hill, counted them twice, and found 41 where there should have been 42. "
)
# Two correct runs round differently, and a deep model amplifies that. For the loss and gradients:
TOLERANCES = {"float32": (1e-4, 1e-3), "float16": (5e-3, 0.05), "bfloat16": (0.03, 0.2)}


def fit(name: str, limit: int) -> dict[str, Any]:
    """The longest rows that LoRA with Adam can train on in ``limit`` bytes."""
    model, tokenizer = _adapted_model(name)
    largest = max(filter(is_floating, arrays_in(model)), key=lambda array: array.size)
    report, most = patch(model), min(tokenizer.model_max_length, LONGEST_ROW)
    with cache_within(limit) as for_arrays:
        moments = 2 * bytes_in(model.trainable_parameters())
        step = step_for_forecasts(model, False, for_arrays - moments)
        return {
            "model": name,
            "dtype": str(largest.dtype).removeprefix("mlx.core."),
            "patch": asdict(report),
            "patch_summary": str(report),
            "limit_bytes": limit,
            "weight_bytes": bytes_in(model),
            "longest_row_at_full_speed": step.longest_row(most, at_full_speed=True) if step else 0,
            "longest_row": step.longest_row(most) if step else 0,
        }


def compare(fitted: dict[str, Any], tokens: int, checkpoint: bool) -> dict[str, Any]:
    """Both steps, on as many of ``tokens`` as mlx-lm's has room for."""
    if fitted["longest_row_at_full_speed"] < LEAST_TOKENS:  # even measuring it would be unsafe
        return NO_ROOM
    gc.collect()  # the model that was fitted
    mx.clear_cache()
    results = without_tf32(_run_both, fitted, tokens, checkpoint)  # its errors would hide ours
    if may_use_tf32() and "steps" in results:  # but training would use it, so time that
        results["steps"] = _run_both(fitted, tokens, checkpoint)["steps"]
    return results


def _run_both(fitted: dict[str, Any], tokens: int, checkpoint: bool) -> dict[str, Any]:
    model, tokenizer = _adapted_model(fitted["model"])
    mx.eval(model.state)
    batch_of, limit = partial(_uneven_batch, tokenizer.encode(TEXT)), fitted["limit_bytes"]

    block_class = type(model.layers[0])
    # mlx-lm would change the class for good.
    with rebound(block_class, __call__=block_class.__call__), queueing_up_to(limit):
        if checkpoint:
            grad_checkpoint(model.layers[0])
        stock = _stock_step(model)
        try:
            tokens = _tokens_that_fit(lambda count: stock(*batch_of(count)), tokens, limit)
            if not tokens:
                return NO_ROOM
            batch, lengths = batch_of(tokens)
            before, expected = _measure("mlx-lm", stock, batch, lengths)
        except (RuntimeError, ValueError) as error:  # as for gpt-oss on Metal
            return {"not_compared": f"its step raises ({error})", "ok": True}
    patch(model, recompute=checkpoint)
    step = lm_value_and_grad(model, checkpoint=checkpoint)
    after, found = _measure("swiglu-mlx", step, batch, lengths)

    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return {
        "grad_checkpoint": checkpoint,
        "batch": list(batch[:, 1:].shape),
        "row_tokens": lengths[:, 1].tolist(),
        "steps": [before, after],
        "loss_error": errors[0],
        "gradient_error": errors[1],
        "ok": all(map(operator.le, errors, TOLERANCES[fitted["dtype"]])),
    }


def _tokens_that_fit(step: Callable[[int], Any], tokens: int, limit: int) -> int:
    """``tokens``, halved until smaller runs of ``step(tokens)`` show that it fits. Or else 0."""

    def measure(pairs: int, _: float) -> Footprint:  # in pairs, as the least rows need 16 tokens
        return Footprint(0, peak_bytes(partial(step, 2 * pairs), drained=True))

    curve, room = Curve(measure, blocks=0, widest=tokens), limit - settled_bytes()
    while tokens >= LEAST_TOKENS and curve.at(tokens // 2).working > room:
        if not curve.learn_towards(tokens // 2, room):
            tokens //= 2
    return tokens if tokens >= LEAST_TOKENS else 0


def _adapted_model(name: str) -> tuple[nn.Module, Any]:
    """Its weights are not read yet, as they may not fit."""
    model, tokenizer = load_model(name, lazy=True)
    mx.random.seed(0)
    linear_to_lora_layers(model.freeze(), min(ADAPTED_BLOCKS, len(model.layers)), LORA)
    for module in model.modules():
        if "lora_b" in module:  # at zero, it would leave lora_a with no gradient to compare
            module.lora_b = 1e-4 * mx.random.normal(module.lora_b.shape)
    return model.train(), tokenizer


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
