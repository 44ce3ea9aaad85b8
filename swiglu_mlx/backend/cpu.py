"""All tuning for MLX's CPU back end. None of it runs on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import mlx.core as mx

from . import device
from .ordering import barrier

# With fewer rows per matrix, converting it to float32 can cost more than BLAS saves.
MIN_ROWS_TO_WIDEN = 4
MIN_ROWS_TO_DEQUANTIZE = 32
MIN_EVAL_TOKENS = 32  # fewer is decoding, where our Python would show
MIN_PRODUCTS_TO_PACE = 2**28  # a few milliseconds, which hide its cost
EMPTY_OPS = 30

_pacing = ContextVar("pacing", default=True)


def is_current() -> bool:
    return device.gpu_backend() is None


def plain_matmul_is_slow(x: mx.array) -> bool:
    """Whether MLX would multiply ``x`` with its own loops. Only float32 reaches BLAS."""
    return x.itemsize < 4 and is_current() and device.has_fast_blas()


def blas_pays(x: mx.array, weight: mx.array) -> bool:
    """Whether to convert ``weight`` to float32 for a product with ``x``."""
    matrices = len(weight) if weight.ndim == 3 else 1
    rows = MIN_ROWS_TO_DEQUANTIZE if weight.dtype == mx.uint32 else MIN_ROWS_TO_WIDEN
    return x.size >= rows * matrices * x.shape[-1] and is_current() and device.has_fast_blas()


def eval_pays(x: mx.array) -> bool:
    """Whether our matmuls and gate beat MLX's own on ``x`` in eval mode."""
    return x.ndim > 1 and x.size >= MIN_EVAL_TOKENS * x.shape[-1] and is_current()


def widened(x: mx.array, weight: mx.array) -> mx.array:
    """``x`` in the dtype that multiplies ``weight`` best. The CPU's experts take only float32."""
    per_expert = weight.ndim == 3 and is_current()
    return x.astype(mx.float32) if x.itemsize < 4 and (per_expert or blas_pays(x, weight)) else x


def dequantize_4_bits(weight: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    """Faster than ``mx.dequantize``, as it looks up both codes of a byte at once."""
    byte = mx.arange(256)
    pairs = mx.stack([byte % 16, byte // 16], axis=1).astype(mx.float32).view(mx.uint64)
    codes = mx.take_along_axis(pairs.flatten(), weight.view(mx.uint8).flatten(), 0).view(mx.float32)
    groups = codes.reshape(*scales.shape, -1)
    return (groups * scales[..., None] + biases[..., None]).flatten(-2)


def paced(product: mx.array, terms: int) -> mx.array:
    """A matmul's result, followed by empty ops if it takes long to compute.

    MLX's CPU back end allocates results some 50 ops ahead of computing them. That raises the peak,
    and overflows its 32 MB buffer cache into page faults that can take a third of a step.
    """
    if product.size * terms < MIN_PRODUCTS_TO_PACE or not (is_current() and _pacing.get()):
        return product
    source = mx.stop_gradient(product)
    views = [mx.broadcast_to(source, (n, *product.shape)) for n in range(1, EMPTY_OPS)]
    return barrier([product, *views])[0]


@contextmanager
def exportable() -> Iterator[None]:
    """Inside, matmuls are not paced, as pacing can be neither exported nor compiled shapeless."""
    token = _pacing.set(False)
    try:
        yield
    finally:
        _pacing.reset(token)
