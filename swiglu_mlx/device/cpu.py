"""Faster routes for MLX's CPU back end. On a GPU each is MLX's own op, or nothing."""

import math
from functools import cache, partial

import mlx.core as mx

from ..transforms.autodiff import with_vjp
from ..transforms.ordering import barrier
from ..transforms.switches import exportable
from . import converting_pays, is_cpu, table_pays

MIN_PRODUCTS_TO_PACE = 2**28  # a few milliseconds, which hide its cost
EMPTY_OPS = 30
STEPS_PER_UNIT = 128
TABLE_SIZE = 256 * STEPS_PER_UNIT


def widened(x: mx.array, weight: mx.array) -> mx.array:
    """``x`` in the dtype that multiplies ``weight`` best. The CPU's experts take only float32."""
    per_expert = weight.ndim == 3 and is_cpu()
    widens = x.itemsize < 4 and (per_expert or converting_pays(x, weight))
    return x.astype(mx.float32) if widens else x


def dequantize_4_bits(weight: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    """Faster than ``mx.dequantize``, as it looks up both codes of a byte at once."""
    if exportable.is_on():  # a view cannot be compiled shapeless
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
    if not exportable.is_on():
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
    if product.size * terms < MIN_PRODUCTS_TO_PACE or exportable.is_on() or not is_cpu():
        return product
    source, shape = mx.stop_gradient(product), product.shape
    views = [mx.broadcast_to(source, (n, *shape)) for n in range(1, EMPTY_OPS)]
    return barrier([product], *views)[0]
