"""Compare one LoRA step of an mlx-lm model before and after ``patch`` and ``lm_loss``."""

import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import load
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from ..backend.autodiff import is_floating
from ..backend.trees import arrays_in
from ..core import mlp
from ..lm.logprobs import least_tile_tokens
from ..lm.loss import lm_loss
from ..lm.patch import patch
from .measure import peak_bytes, relative_error

LORA = {"rank": 8, "scale": 20.0, "dropout": 0.0}
ADAPTED_BLOCKS = 16
SEQUENCE = 256
TEXT = (
    "The river rose in the night, and by morning the lower fields were under water. We moved the "
    "sheep to the hill, counted them twice, and found 41 where there should have been 42. "
)
# Two correct runs round differently, and a deep model amplifies that. For the loss and gradients:
TOLERANCES = {"float32": (1e-4, 1e-3), "float16": (5e-3, 0.05), "bfloat16": (0.03, 0.2)}


def compare(name: str, tokens: int) -> dict[str, Any]:
    if tokens < (least := 2 * least_tile_tokens()):
        sys.exit(f"swiglu-mlx: expected --tokens of at least {least}, received {tokens}.")
    model, tokenizer = _load(name)
    floats = filter(is_floating, arrays_in(model))
    dtype = str(max(floats, key=lambda array: array.size).dtype).removeprefix("mlx.core.")
    _add_adapters(model)
    batch = _batch(tokenizer.encode(TEXT), tokens)
    before, expected = _measure("mlx-lm", model, default_loss, batch)
    report = patch(model)
    with mock.patch.object(mlp, "SMALL_INPUT", 0):  # or a narrow model would run stock twice
        after, found = _measure("swiglu-mlx", model, lm_loss, batch)
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return {
        "model": name,
        "dtype": dtype,
        "batch": list(batch[:, 1:].shape),
        "patch": {"patched": report.patched, "skipped": report.skipped},
        "steps": [before, after],
        "loss_error": errors[0],
        "gradient_error": errors[1],
        "ok": all(error <= most for error, most in zip(errors, TOLERANCES[dtype], strict=True)),
    }


def _load(name: str) -> Any:
    try:
        return load(name)
    except Exception as error:  # from the hub, the files, the tokenizer or the model's class
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        sys.exit(
            f"swiglu-mlx: cannot load {name!r} ({reason}). Give a folder with config.json and "
            "the weights, or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )


def _add_adapters(model: nn.Module) -> None:
    mx.random.seed(0)
    model.freeze()
    linear_to_lora_layers(model, min(ADAPTED_BLOCKS, len(model.layers)), LORA)
    for module in model.modules():
        if "lora_b" in module:  # at zero, it would leave lora_a with no gradient to compare
            module.lora_b = 1e-4 * mx.random.normal(module.lora_b.shape)
    mx.eval(model.train().state)


def _batch(ids: list[int], tokens: int) -> mx.array:
    size = -(-tokens // SEQUENCE)
    width = -(-tokens // size) + 1
    return mx.array(ids)[mx.arange(size * width) % len(ids)].reshape(size, width)


def _measure(
    name: str, model: nn.Module, loss: Callable[..., Any], batch: mx.array
) -> tuple[dict[str, Any], tuple[mx.array, Any]]:
    """The cost of a step, compiled as mlx-lm's trainer does, and its loss and gradients."""
    print(f"Running two steps with {name}...", file=sys.stderr, flush=True)
    lengths = mx.array([[0, batch.shape[1]]] * len(batch))
    state = [model.state, mx.random.state]
    value_and_grad = nn.value_and_grad(model, loss)
    step = mx.compile(lambda *data: value_and_grad(model, *data), inputs=state, outputs=state)
    (value, _), grads = step(batch, lengths)
    mx.eval(value, grads, state)
    started: list[float] = []

    def timed() -> Any:  # one run serves both measures, as it can take minutes on a CPU
        started.append(time.perf_counter())
        return step(batch, lengths)

    peak = peak_bytes(timed)
    cost = {"seconds": time.perf_counter() - started[0], "peak_bytes": peak}
    return {"run": name, "loss": float(value), **cost}, (value, grads)
