"""The files of a training run, in the current folder."""

import json
import string
from pathlib import Path

import mlx.core as mx


def configure(**options):
    with open("base.yaml", "a") as config:
        config.writelines(f"{name}: {json.dumps(value)}\n" for name, value in options.items())


def write_data(train, **other_splits):
    """Write rows of (prompt tokens, completion tokens), and return the flags that train on them.

    The end token is one of the completion's.
    """
    text = 20 * string.ascii_letters
    Path("rows").mkdir(exist_ok=True)
    for split, rows in {"train": train, **other_splits}.items():
        records = ({"prompt": text[:p], "completion": text[c : 2 * c - 1]} for p, c in rows)
        Path("rows", f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return ["--data", "rows", "--mask-prompt"]


def trained(folder, name="adapters.safetensors"):
    """The saved weights, read now, as the file may be replaced later."""
    weights = mx.load(f"{folder}/{name}")
    mx.eval(weights)
    return weights
