"""Train Qwen3.5 and its kin through MLX's fused gated delta rule, not mlx-lm's loop over tokens."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx

from ... import device
from ...transforms.replacing import replacing
from ...transforms.trials import trial

# Before the M5, the backward kernel stores the state at each token: 2 MiB, for 32 heads.
SEGMENT_TOKENS = 128
TRIAL_TOKENS = 19  # more than one of the kernels' chunks, and not a whole number of them
TRIAL_TOLERANCE = 0.03  # the kernels may multiply in half precision

Recurrence = Callable[..., Any]  # (q, k, v, decay, beta, state) -> (output, final state)
Sizes = tuple[tuple[tuple[int, ...], mx.Dtype], ...]  # one token's q, k, v, decay and beta


def fused_recurrence() -> AbstractContextManager[None]:
    """Inside, mlx-lm's gated delta layers train through Metal's kernels.

    Enter it around the whole ``value_and_grad`` call, as checkpointed blocks run again in it.
    """
    gated_delta = sys.modules.get("mlx_lm.models.gated_delta")  # loaded by the models that use it
    if gated_delta is None or device.gpu_backend() != "metal":
        return nullcontext()
    return replacing(gated_delta, "gated_delta_ops", _recurrence)


def recurrence_left_out() -> AbstractContextManager[None]:
    """Inside, a few ops stand in for the loop, whose graph would take seconds to read."""
    gated_delta = sys.modules.get("mlx_lm.models.gated_delta")
    return replacing(gated_delta, "gated_delta_ops", _stand_in) if gated_delta else nullcontext()


def _stand_in(_: Recurrence, *args: Any) -> Any:
    q, k, v, decay, beta, state, _ = args
    return (v * (q.sum() + k.sum() + decay.sum() + beta.sum())).astype(q.dtype), state


def _recurrence(loop: Recurrence, *args: Any) -> Any:
    *by_token, state, mask = args
    sizes = tuple((array.shape[2:], array.dtype) for array in by_token)
    if mask is None and _agrees_with_loop(loop, sizes):  # no kernel takes a mask
        return _fused(*by_token, state)
    return loop(*args)


def _fused(*arrays: mx.array) -> tuple[mx.array, mx.array]:
    *by_token, state = arrays
    dtype, length = by_token[0].dtype, by_token[0].shape[1]
    if dtype == mx.float16:  # MLX has no backward kernel for it on an M5
        by_token = [array.astype(mx.float32) for array in by_token]
    cuts = list(range(SEGMENT_TOKENS, length, SEGMENT_TOKENS))
    outputs = []
    segments = zip(*(mx.split(array, cuts, axis=1) for array in by_token), strict=True)
    for q, k, v, decay, beta in segments:
        output, state = mx.fast.gated_delta_update(q, k, v, decay, beta, state)
        outputs.append(output)
    return mx.concatenate(outputs, axis=1).astype(dtype), state


@trial("MLX's fused recurrence failed, so mlx-lm's slower loop runs")
def _agrees_with_loop(loop: Recurrence, sizes: Sizes) -> bool:
    """Whether the output, the final state and every gradient are the loop's."""
    q, k, v, decay, beta, state = _samples(sizes)

    def results(recurrence: Recurrence) -> list[mx.array]:
        outputs, grads = mx.vjp(recurrence, [q, k, v, decay, beta, state], [v, state])
        return [array.astype(mx.float32) for array in (*outputs, *grads)]

    pairs = zip(results(_fused), results(loop), strict=True)
    errors = [mx.linalg.norm(found - right) / mx.linalg.norm(right) for found, right in pairs]
    return bool(mx.allclose(mx.stack(errors), mx.array(0), atol=TRIAL_TOLERANCE))


def _samples(sizes: Sizes) -> list[mx.array]:
    """Inputs in a model's ranges, drawn without the global generator."""
    (_, key_dims), (heads, value_dims) = sizes[1][0], sizes[2][0]
    unit = key_dims**-0.5  # keeps a key's norm under 1
    ranges = [(-unit, unit), (-unit, unit), (-1, 1), (0.7, 1), (0, 1)]
    state_key, *keys = mx.random.split(mx.random.key(0), 1 + len(sizes))
    by_token = [
        mx.random.uniform(low, high, (1, TRIAL_TOKENS, *shape), key=key).astype(dtype)
        for (low, high), (shape, dtype), key in zip(ranges, sizes, keys, strict=True)
    ]
    return [*by_token, mx.random.normal((1, heads, value_dims, key_dims), key=state_key)]
