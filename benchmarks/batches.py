"""Batches as mlx-lm's trainer makes them, from nothing but the lengths of their rows."""

import json
import math
from pathlib import Path

import mlx.core as mx
import numpy as np

Row = tuple[int, int]  # the first position that counts, and the length
Batch = tuple[mx.array, mx.array]  # the tokens, and each row's first and last counted position

PUBLIC_ROWS: dict[str, list[Row]] = json.loads(
    (Path(__file__).parent / "data" / "lengths.json").read_text()
)
PAD_TO = 32


def even_rows(count: int, tokens: int, first: int = 1) -> list[Row]:
    """Rows that each put ``tokens`` positions through the model."""
    return [(first, tokens + 1)] * count


def chat_rows(count: int) -> list[Row]:
    """Masked prompts and their answers, lognormal about 150 and 250 tokens."""
    generator = np.random.default_rng(0)
    prompts, answers = (generator.lognormal(math.log(n), 0.6, count) for n in (150, 250))
    return [(int(p), min(int(p + a), 2048)) for p, a in zip(prompts, answers, strict=True)]


def padded_width(last_position: int) -> int:
    return 1 + math.ceil(last_position / PAD_TO) * PAD_TO


def batches(rows: list[Row], size: int, vocabulary: int = 1000, shared: int = 0) -> list[Batch]:
    """Consecutive rows together, filled with random tokens, and padded as little as mlx-lm may.

    All rows start with the same ``shared`` tokens.
    """
    generator, made = np.random.default_rng(0), []
    start = generator.integers(vocabulary, size=shared)
    for index in range(0, len(rows) - size + 1, size):
        spans = [[first, length - 1] for first, length in rows[index : index + size]]
        width = padded_width(max(last for _, last in spans))
        tokens = generator.integers(vocabulary, size=(size, width), dtype=np.int32)
        tokens[:, :shared] = start
        made.append((mx.array(tokens), mx.array(spans)))
    return made


def with_one_prompt(batch: Batch) -> Batch:
    """The batch, with its first row's prompt in every row."""
    tokens, spans = map(np.array, batch)
    prompt = slice(spans[0, 0])
    tokens[:, prompt] = tokens[0, prompt]
    return mx.array(tokens), mx.array(spans)


def with_weights(batch: Batch) -> tuple[mx.array, mx.array]:
    """The tokens, and whether each counts, as ``swiglu-mlx lora`` gives them to the step."""
    tokens, spans = batch
    position, spans = np.arange(tokens.shape[1]), np.array(spans)
    return tokens, mx.array((spans[:, :1] <= position) & (position <= spans[:, 1:]))
