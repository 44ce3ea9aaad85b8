"""The cost of Metal's fused attention, with a causal mask."""

from itertools import product
from typing import NamedTuple

from .costs import Work
from .graph import Op

BLOCK = 1024  # the backward pass takes this many queries and keys at a time
WIDE = 4  # the item size of float32


class Backward(NamedTuple):
    matmuls: Work
    others: Work
    scratch_bytes: int
    scratch_elements: int


def forward_flops(op: Op) -> int:
    """Two matmuls, over the keys that each query sees."""
    (batch, heads, queries, size), (*_, keys, _) = (array.shape for array in op.inputs[:2])
    seen = queries * keys - queries * (queries - 1) // 2
    return 2 * 2 * batch * heads * seen * size


def backward(op: Op) -> Backward:
    """Five matmuls and six other kernels for each block of scores that is not wholly masked."""
    q, k = op.inputs[:2]
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    item = q.itemsize

    def elements(rows: int, columns: int) -> tuple[int, int, int, int]:
        """Of a block's scores, queries and keys, and of its three gradients, for every head."""
        per_token = batch * heads * size
        scores, grads = batch * heads * rows * columns, per_token * (rows + 2 * columns)
        return scores, per_token * rows, batch * key_heads * size * columns, grads

    matmuls, others = Work(), Work(1, moved=2 * item * batch * heads * queries * size)
    for row, column in product(range(0, queries, BLOCK), range(0, keys, BLOCK)):
        rows, columns = min(BLOCK, queries - row), min(BLOCK, keys - column)
        if column < keys - queries + row + rows:
            scores, qs, ks, grads = elements(rows, columns)
            moved = (WIDE + 4 * item) * scores + WIDE * (qs + ks)
            moved += item * (3 * qs + 2 * ks + grads)
            matmuls += Work(5, moved, flops=5 * 2 * scores * size)
            # Widen the queries and keys, find the scores' gradient, and add to three sums.
            moved = (item + WIDE) * (qs + ks) + (WIDE + 3 * item) * scores + 3 * item * grads
            others += Work(6, moved)

    scores, qs, ks, grads = elements(min(BLOCK, queries), min(BLOCK, keys))
    sums = batch * size * (heads * queries + 2 * key_heads * keys)
    scratch = (WIDE + 2 * item) * scores + WIDE * (qs + ks + sums) + item * grads
    return Backward(matmuls, others, scratch, 3 * scores + qs + ks + sums + grads)
