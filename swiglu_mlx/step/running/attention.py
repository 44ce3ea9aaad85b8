"""Gradients for the attention calls on which a GPU's fused backward pass raises."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from ... import device
from ...core.recompute import recomputed
from ...transforms.autodiff import Arrays, vjp_of_floats, with_vjp
from ...transforms.replacing import replacing
from ...transforms.trees import arrays_in, structure_of, with_arrays

MIN_FUSED_QUERIES = 9  # fewer go to the kernels for decoding, which have no backward pass
SCORES_PER_TILE = 2**25


@contextmanager
def differentiable_attention() -> Iterator[None]:
    """Inside, attention has a gradient on Metal even with sinks, as in gpt-oss, or few queries.

    Enter it around the whole ``value_and_grad`` call, as checkpointed blocks run again in it.
    """
    with ExitStack() as stack:
        if device.gpu_backend():
            stack.enter_context(replacing(mx.fast, "rope", _rope))
        if device.gpu_backend() == "metal":
            stack.enter_context(replacing(mx.fast, "scaled_dot_product_attention", _attention))
        yield


def _rope(rope: Callable[..., mx.array], *args: Any, freqs: Any = None, **options: Any) -> mx.array:
    """Checkpointing differentiates all of a block's arrays. For ``freqs``, a GPU would raise."""
    if freqs is None:
        return rope(*args, **options)
    return _with_nan_gradient(rope(*args, freqs=mx.stop_gradient(freqs), **options), freqs)


# Nothing reads that gradient unless the frequencies train, and then a zero would pass for right.
_with_nan_gradient: Any = mx.custom_function(lambda out, freqs: out)
_with_nan_gradient.vjp(lambda inputs, d_out, _: (d_out, mx.nan * inputs[1]))


def _attention(
    attend: Callable[..., mx.array],
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
    **options: Any,
) -> mx.array:
    batch, heads, queries, _ = q.shape
    if sinks is None and queries >= MIN_FUSED_QUERIES:
        return attend(q, k, v, mask=mask, **options)

    # The unfused backward pass holds every score, so it takes a few key heads at a time.
    _, key_heads, keys, _ = k.shape
    tile = max(1, SCORES_PER_TILE // (batch * heads // key_heads * queries * keys))
    if isinstance(mask, mx.array) and mask.shape[-3:-2] > (1,):  # it differs between heads
        tile = key_heads

    def attend_tile(mask: Any, *by_key_head: mx.array) -> mx.array:
        q, k, v, *sinks = (array.flatten(0, 1) for array in by_key_head)
        q, k, v = (array.swapaxes(0, 1) for array in (q, k, v))
        arguments = {"mask": mask, "sinks": sinks[0] if sinks else None}
        out = _with_unfused_vjp(partial(attend, **options), (q, k, v), arguments)
        return out.swapaxes(0, 1).reshape(*by_key_head[0].shape[:-1], -1)

    by_head = [array.swapaxes(0, 1) for array in (q, k, v)] + arrays_in(sinks)
    by_key_head = (mx.unflatten(array, 0, (key_heads, -1)) for array in by_head)
    return recomputed(attend_tile, mask, *by_key_head, tile=tile).flatten(0, 1).swapaxes(0, 1)


def _with_unfused_vjp(attend: Callable[..., mx.array], *call: Any) -> mx.array:
    """MLX reads its switch both as it traces attention and as it traces that call's gradient."""
    structure = structure_of(call)

    def forward(arrays: Arrays) -> mx.array:
        args, kwargs = with_arrays(structure, arrays)
        with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
            return attend(*args, **kwargs)

    def backward(arrays: Arrays, d_out: mx.array) -> Arrays:
        with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
            return vjp_of_floats(lambda same: [forward(same)], arrays, [d_out])[1]

    return with_vjp(forward, backward, arrays_in(call))
