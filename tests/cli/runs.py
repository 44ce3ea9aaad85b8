"""The files of a training run, in the current folder."""

import json
import shutil
import string
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from tests.support import tiny_models

# The command. It has no use for PyTorch, which transformers would take seconds to import.
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("swiglu_mlx", run_name="__main__")
"""


def configure(**options):
    with open("base.yaml", "a") as config:
        config.writelines(f"{name}: {json.dumps(value)}\n" for name, value in options.items())


def write_records(**splits):
    """Write each split's records, and return the flags that name them."""
    Path("rows").mkdir(exist_ok=True)
    for split, records in splits.items():
        Path("rows", f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return ["--data", "rows"]


def write_data(train, **other_splits):
    """Write rows of (prompt tokens, completion tokens), and return the flags that train on them.

    The end token is one of the completion's.
    """
    text = 20 * string.ascii_letters
    splits = {
        split: [{"prompt": text[:p], "completion": text[c : 2 * c - 1]} for p, c in rows]
        for split, rows in {"train": train, **other_splits}.items()
    }
    return [*write_records(**splits), "--mask-prompt"]


def save_model(folder, model, bits=None, **config):
    """Save another model, with the tokenizer of the usual one."""
    shutil.copytree("model", folder)
    if bits:
        nn.quantize(model, 32, bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    mx.save_safetensors(f"{folder}/model.safetensors", dict(tree_flatten(model.parameters())))
    config = {**tiny_models.CONFIG, "model_type": model.model_type, **config}
    Path(folder, "config.json").write_text(json.dumps(config))


def files(folder="adapters"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def trained(folder, name="adapters.safetensors"):
    """The saved weights, read now, as the file may be replaced later."""
    weights = mx.load(f"{folder}/{name}")
    mx.eval(weights)
    return weights
