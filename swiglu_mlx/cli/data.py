"""The data of ``swiglu-mlx lora``: read it, say what it holds, and cut it into batches."""

import json
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner import datasets as stock

from ..step.planning.rows import common_length
from .rows import Row, checksum, text_of, tokenized
from .stock import one_line_errors, rebound, refuse

Batch = tuple[mx.array, mx.array]  # token ids, and whether predicting each one counts

_SPLITS = ("train", "valid", "test")
_ROWS_AT_ONCE = 256  # for the tokenizer
_WIDTH_STEP = 32  # as in mlx-lm
_WORTHWHILE_START = 0.1  # of a row, on average


def load(options: Any, tokenizer: Any) -> dict[str, list[Row]]:
    """The rows of each split that the run uses."""
    used = {"train": options.train, "valid": options.train, "test": options.test}
    folder = Path(options.data)
    if getattr(options, "hf_dataset", None) or not folder.exists():
        found = dict(zip(_SPLITS, _from_hub(options, tokenizer), strict=True))
    elif folder.is_dir():
        found = {s: _rows(_lines(folder / f"{s}.jsonl"), tokenizer, options) for s in _SPLITS}
    else:
        refuse(f"expected --data to be a folder with train.jsonl, received the file {folder}")
    splits = {split: list(found[split]) for split in _SPLITS if used[split]}
    for split, rows in splits.items():
        if not rows and split != "valid":
            refuse(f"{options.data} has no {split}.jsonl, or that has no rows")
        if rows and not any(row.counts[: options.max_seq_length].any() for row in rows):
            refuse(f"no token of the {split} data counts within max_seq_length")
    return splits


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of a file, after the place where it is."""
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if line.strip():
            place = f"{path}, line {number}"
            with one_line_errors(f"read {place}", "Expected one JSON object a line, in UTF-8."):
                record = json.loads(line.decode("utf-8-sig"))
            yield place, record


def _from_hub(options: Any, tokenizer: Any) -> Any:
    """The splits, fetched by mlx-lm."""

    def create_dataset(records: Any, _tokenizer: Any, features: Any) -> Iterator[Row]:
        if isinstance(records, dict):  # with no split named, mlx-lm loads them all
            refuse("--test needs a test_split in hf_dataset")
        name = f"the {records.split} split of {getattr(features, 'path', options.data)}"
        places = (f"{name}, row {number}" for number in count(1))
        placed = zip(places, map(_without_nulls, records), strict=False)
        return _rows(placed, tokenizer, options, features)

    with rebound(stock, create_dataset=create_dataset, ConcatenatedDataset=chain.from_iterable):
        if getattr(options, "hf_dataset", None):
            with one_line_errors("load hf_dataset"):
                return stock.load_custom_hf_dataset(deepcopy(options), tokenizer)  # it edits them
        action = f"find the data: there is no folder {options.data!r}, nor does that name load"
        with one_line_errors(f"{action} from Hugging Face"):
            return stock.load_hf_dataset(options.data, tokenizer, options)


def _without_nulls(value: Any) -> Any:
    """A column of objects gives each of them the keys of all, so a call gains others' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _rows(
    records: Iterable[tuple[str, Any]], tokenizer: Any, options: Any, features: Any = None
) -> Iterator[Row]:
    texts = []
    for place, record in records:
        with one_line_errors(f"use {place}"):
            texts.append(text_of(record, tokenizer, options, features or options))
    for _, alike in groupby(texts, key=lambda text: bool(text.roles)):
        while some := list(islice(alike, _ROWS_AT_ONCE)):
            yield from tokenized(some, tokenizer)


def describe(split: str, rows: list[Row], options: Any) -> Iterator[str]:
    """Lines that say what the run will use of a split, and what it will leave out."""
    if not rows:
        yield f"{split}: no rows, so the run is not validated"
        return
    limit, batches = options.max_seq_length, math.ceil(len(rows) / options.batch_size)
    counted = [int(row.counts[:limit].sum()) for row in rows]
    tokens = sum(min(len(row.ids), limit) for row in rows)
    yield f"{split}: {len(rows):,} rows, in which {sum(counted):,} of {tokens:,} tokens count"
    if split == "train":
        yield f"  {options.iters:,} iterations make {options.iters / batches:,.2f} epochs"
    elif 0 <= (most := options.val_batches if split == "valid" else options.test_batches) < batches:
        yield f"  {most:,} of its {batches:,} batches are used, the same ones each time"
    if cut := [row for row in rows if len(row.ids) > limit]:
        lost = sum(row.counts[limit:].sum() for row in cut)
        yield (
            f"  --max-seq-length {limit} cuts {len(cut):,} rows short, and loses {lost:,} tokens "
            f"that would count. The longest row has {max(len(row.ids) for row in cut):,} tokens"
        )
    if empty := counted.count(0):
        yield f"  {empty:,} rows have no token that counts"
    if not options.mask_prompt or options.assistant_only:
        return
    if left_out := sum(row.roles[:-1].count("assistant") for row in rows):
        yield (
            f"  --mask-prompt counts only each row's last message, and leaves out {left_out:,} "
            "earlier assistant turns. --assistant-only counts them all"
        )
    if others := sum(row.roles[-1] != "assistant" for row in rows):
        yield f"  in {others:,} rows, the last message counts but is not the assistant's"


def fingerprint(rows: list[Row], tokenizer: Any) -> int:
    """A number that changes with the records, their order, or the chat template."""
    return checksum([tokenizer.chat_template, [row.checksum for row in rows]])


def epochs(rows: list[Row], options: Any) -> Iterator[list[list[Row]]]:
    """Each epoch's batches, as in mlx-lm: neighbouring rows, with the batches in a random order."""
    size, generator = options.batch_size, np.random.RandomState(options.seed)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    while True:
        yield [batches[index] for index in generator.permutation(len(batches))]


def recurs(rows: list[Row], options: Any) -> bool:
    """Whether training meets a row again, or all rows share a start that is worth remembering."""
    if options.iters > math.ceil(len(rows) / options.batch_size):
        return True
    start = min(common_length([rows[0].ids.tolist(), row.ids.tolist()]) for row in rows)
    return start * len(rows) >= _WORTHWHILE_START * sum(len(row.ids) for row in rows)


def sample(rows: list[Row], options: Any, most: int) -> list[list[Row]]:
    """The same batches each time: at ``most`` so many, or all of them if that is -1."""
    return next(epochs(rows, options))[: None if most == -1 else most]


def padded(rows: list[Row], max_length: int) -> Batch:
    """This rank's share of the rows. If it has none, it gets one in which nothing counts."""
    world = mx.distributed.init()
    rows = rows[world.rank() :: world.size()]
    longest = max((len(row.ids) for row in rows), default=1)
    width = min(1 + _WIDTH_STEP * math.ceil(longest / _WIDTH_STEP), max_length)
    ids = np.zeros((max(len(rows), 1), width), np.int32)
    counts = np.zeros(ids.shape, bool)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)] = row.ids[:width]
        counts[index, : len(row.ids)] = row.counts[:width]
    return mx.array(ids), mx.array(counts)
