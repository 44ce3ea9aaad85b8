"""All tuning for MLX's CPU back end. None of it runs on a GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

import mlx.core as mx
import mlx.nn as nn

from .. import device
from ..transforms.autodiff import with_vjp
from ..transforms.ordering import barrier

# With fewer rows per matrix, converting it to float32 can cost more than BLAS saves.
MIN_ROWS_TO_WIDEN = 4
MIN_ROWS_TO_DEQUANTIZE = 32
MIN_EVAL_TOKENS = 32  # fewer is decoding, where our Python would show
MIN_FLOAT32_EVAL_TOKENS = 256
MIN_PRODUCTS_TO_PACE = 2**28  # a few milliseconds, which hide its cost
EMPTY_OPS = 30
MIN_TILE_ELEMENTS = 2**18
MIN_HEAD_TILE_TOKENS = 128
MIN_SIZE_FOR_TABLE = 2**15
STEPS_PER_UNIT = 128
TABLE_SIZE = 256 * STEPS_PER_UNIT

_ordinary_ops_only = ContextVar("ordinary_ops_only", default=False)


def is_current() -> bool:
    return device.gpu_backend() is None


def expected_speedup(x: mx.array) -> int:
    """Roughly how many times as fast as MLX's own our matmuls are. Only float32 reaches BLAS."""
    return 16 if x.itemsize < 4 and is_current() and device.has_fast_blas() else 1


def beats_plain_matmul(x: mx.array, weight: mx.array) -> bool:
    return (x.itemsize < 4 or weight.dtype == mx.uint32) and blas_pays(x, weight)


def blas_pays(x: mx.array, weight: mx.array) -> bool:
    """Whether to convert ``weight`` to float32 for a product with ``x``."""
    matrices = len(weight) if weight.ndim == 3 else 1
    rows = MIN_ROWS_TO_DEQUANTIZE if weight.dtype == mx.uint32 else MIN_ROWS_TO_WIDEN
    return x.size >= rows * matrices * x.shape[-1] and is_current() and device.has_fast_blas()


def eval_pays(x: mx.array) -> bool:
    """Whether our matmuls and gate beat MLX's own on ``x`` in eval mode."""
    return x.ndim > 1 and x.size >= MIN_EVAL_TOKENS * x.shape[-1] and is_current()


def table_pays(x: mx.array) -> bool:
    """Whether to take the sigmoid of ``x`` from a table."""
    return x.size >= MIN_SIZE_FOR_TABLE and is_current()


def eval_pays_for_a_proof(x: mx.array, weights: list[mx.array]) -> bool:
    """Whether eval mode gains more than a proof costs. In float32, only the gate gains."""
    all_float32 = all(array.dtype == mx.float32 for array in (x, *weights))
    return not all_float32 or x.size >= MIN_FLOAT32_EVAL_TOKENS * x.shape[-1]


def only_we_can_run(experts: nn.Module) -> bool:
    """Whether these experts have half-precision weights, on which MLX's CPU back end raises."""
    weights = (part["weight"] for part in experts.modules() if "weight" in part)
    return is_current() and any(weight.ndim == 3 and weight.itemsize == 2 for weight in weights)


def widened(x: mx.array, weight: mx.array) -> mx.array:
    """``x`` in the dtype that multiplies ``weight`` best. The CPU's experts take only float32."""
    per_expert = weight.ndim == 3 and is_current()
    return x.astype(mx.float32) if x.itemsize < 4 and (per_expert or blas_pays(x, weight)) else x


def dequantize_4_bits(weight: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    """Faster than ``mx.dequantize``, as it looks up both codes of a byte at once."""
    if _ordinary_ops_only.get():  # a view cannot be compiled shapeless
        return mx.dequantize(weight, scales, biases, 8 * weight.size // scales.size, bits=4)
    byte = mx.arange(256)
    pairs = mx.stack([byte % 16, byte // 16], axis=1).astype(mx.float32).view(mx.uint64)
    codes = mx.take_along_axis(pairs.flatten(), weight.view(mx.uint8).flatten(), 0).view(mx.float32)
    groups = codes.reshape(*scales.shape, -1)
    return (groups * scales[..., None] + biases[..., None]).flatten(-2)


def sigmoid(x: mx.array) -> mx.array:
    """``mx.sigmoid``, several times as fast on a long float32 array."""
    if x.dtype != mx.float32 or not table_pays(x):
        return mx.sigmoid(x)
    if not _ordinary_ops_only.get():
        return with_vjp(_sigmoid_by_table, _sigmoid_grad, x, plain=mx.sigmoid)
    return _with_sigmoids_derivatives(_sigmoid_by_table(mx.stop_gradient(x)), x)


def _sigmoid_by_table(x: mx.array) -> mx.array:
    """Look up a nearby value, and correct it. MLX's exp takes one element at a time."""
    table = mx.expand_dims(_sigmoid_table(), list(range(x.ndim - 1)))
    return _corrected(mx.take_along_axis(table, _table_index(x), axis=-1), x)


@cache
def _sigmoid_table() -> mx.array:
    steps = range(-TABLE_SIZE // 2, TABLE_SIZE // 2)
    return mx.array([1 / (1 + math.exp(-step / STEPS_PER_UNIT)) for step in steps])


def _in_steps(x: mx.array) -> mx.array:
    """``x`` in the table's steps, and within its range, beyond which float32 has only 0 and 1."""
    return mx.clip(x * STEPS_PER_UNIT, -TABLE_SIZE // 2, TABLE_SIZE // 2 - 1)


@partial(mx.compile, shapeless=True)
def _table_index(x: mx.array) -> mx.array:
    return (_in_steps(x).astype(mx.int32) + TABLE_SIZE // 2) & (TABLE_SIZE - 1)  # NaN stays inside


@partial(mx.compile, shapeless=True)
def _corrected(s: mx.array, x: mx.array) -> mx.array:
    """sigmoid(x), given s = sigmoid(x - r). For so small an r, exp(-r) = (2 - r) / (2 + r)."""
    steps = _in_steps(x)
    r = (steps - steps.astype(mx.int32)) * (1 / STEPS_PER_UNIT)
    return s / (s + (1 - s) * (4 / (2 + r) - 1))


def _sigmoid_grad(x: mx.array, d_s: mx.array) -> mx.array:
    return mx.vjp(mx.sigmoid, [x], [d_s])[1][0]


@partial(mx.compile, shapeless=True)
def _with_sigmoids_derivatives(s: mx.array, x: mx.array) -> mx.array:
    """``s``, but written as ``sigmoid(x + zero)``, so that autodiff is exact to every order."""
    finite = mx.clip(x, -1e4, 1e4)
    return s / (1 + (1 - s) * mx.expm1(mx.stop_gradient(finite) - finite))


def paced(product: mx.array, terms: int) -> mx.array:
    """A matmul's result, followed by empty ops if it takes long to compute.

    MLX's CPU back end allocates results some 50 ops ahead of computing them. That raises the peak,
    and overflows its 32 MB buffer cache into page faults that can take a third of a step.
    """
    if product.size * terms < MIN_PRODUCTS_TO_PACE or _ordinary_ops_only.get() or not is_current():
        return product
    source = mx.stop_gradient(product)
    views = [mx.broadcast_to(source, (n, *product.shape)) for n in range(1, EMPTY_OPS)]
    return barrier([product, *views])[0]


def ordinary_ops_only() -> bool:
    return _ordinary_ops_only.get()


@contextmanager
def exportable() -> Iterator[None]:
    """Inside, nothing here uses a custom function, which can be neither exported nor shapeless."""
    token = _ordinary_ops_only.set(True)
    try:
        yield
    finally:
        _ordinary_ops_only.reset(token)
