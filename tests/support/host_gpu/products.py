"""Half-precision matrix products as a GPU does them: summed in float32, and rounded once.

On the CPU, ``gather_mm`` and ``segmented_mm`` refuse half precision, the quantized products may sum
in it, and the dense ones differ between Linux and macOS.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

PRODUCTS = [
    (mx.array, "__matmul__"),
    (mx, "matmul"),
    (mx, "addmm"),
    (mx, "gather_mm"),
    (mx, "segmented_mm"),
    (mx, "quantized_matmul"),
    (mx, "gather_qmm"),
]


@contextmanager
def gpu_products():
    """The stand-ins add float32 copies to the graph, so do not measure memory inside."""
    with ExitStack() as stack:
        for owner, name in PRODUCTS:
            stand_in = _summed_in_float32(getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def _summed_in_float32(product):
    def stand_in(*args, **kwargs):
        operands = [leaf for _, leaf in tree_flatten([args, kwargs]) if _is_operand(leaf)]
        dtype = mx.result_type(*operands)
        if dtype.size >= 4:
            return product(*args, **kwargs)
        args, kwargs = tree_map(_widened, [args, kwargs])
        return product(*args, **kwargs).astype(dtype)

    return stand_in


def _is_operand(leaf):
    return isinstance(leaf, mx.array) and mx.issubdtype(leaf.dtype, mx.floating)


def _widened(leaf):
    return leaf.astype(mx.float32) if _is_operand(leaf) else leaf
