"""Batches as mlx-lm's trainer makes them, from nothing but the lengths of their rows."""

import json
import math
from pathlib import Path

import mlx.core as mx

Row = tuple[int, int]  # the first position that counts, and the length
Batch = tuple[mx.array, mx.array]  # the tokens, and each row's first and last counted position

PUBLIC_ROWS: dict[str, list[Row]] = json.loads(
    (Path(__file__).parent / "data" / "lengths.json").read_text()
)
PAD_TO = 32


def even_rows(count: int, tokens: int) -> list[Row]:
    """Rows that each put ``tokens`` positions through the model, all of which count."""
    return [(1, tokens + 1)] * count


def padded_width(last_position: int) -> int:
    return 1 + math.ceil(last_position / PAD_TO) * PAD_TO


def batches(rows: list[Row], size: int, vocabulary: int = 1) -> list[Batch]:
    """Consecutive rows together, filled with random tokens, and padded as little as mlx-lm may."""
    made = []
    for start in range(0, len(rows) - size + 1, size):
        spans = [[first, length - 1] for first, length in rows[start : start + size]]
        width = padded_width(max(last for _, last in spans))
        tokens = mx.random.randint(0, vocabulary, (size, width), key=mx.random.key(start))
        made.append((tokens, mx.array(spans)))
    mx.eval(made)
    return made
