"""One layer from a sharded checkpoint, beside all of it and beside the safetensors library.

The files have just been written, so they come from the page cache.
"""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from safetensors import safe_open

from swiglu_mlx import SwiGLU
from swiglu_mlx.cli.measure import peak_bytes

DIMS, HIDDEN, SHARDS, LAYERS_PER_SHARD = 1024, 2816, 4, 6  # 415 MB in float16
PREFIX = "model.layers.13.mlp."
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("checkpoint"), {}
    layer = SwiGLU(DIMS, HIDDEN, key=mx.random.key(0))
    layer.set_dtype(mx.float16)
    for shard in range(SHARDS):
        name, tensors = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", {}
        for i in range(shard * LAYERS_PER_SHARD, (shard + 1) * LAYERS_PER_SHARD):
            tensors |= layer.state_dict(prefix=f"model.layers.{i}.mlp")
        mx.save_safetensors(folder / name, tensors)
        files |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    yield folder
    for path in folder.iterdir():  # pytest would keep them for several runs
        path.unlink()


def from_state_dict(folder):
    return SwiGLU.from_state_dict(folder, prefix=PREFIX).state_dict(prefix=PREFIX)


def whole_checkpoint(folder):
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in mx.load(path).items()}
    mx.eval(tensors)
    return {key: value for key, value in tensors.items() if key.startswith(PREFIX)}


def safetensors_library(folder):
    tensors = {}
    for key, name in json.loads((folder / INDEX).read_text())["weight_map"].items():
        if key.startswith(PREFIX):
            with safe_open(folder / name, framework="mlx") as shard:
                tensors[key] = shard.get_tensor(key)
    mx.eval(tensors)
    return tensors


WAYS = {
    from_state_dict: "`SwiGLU.from_state_dict`",
    whole_checkpoint: "`mx.load` of every shard",
    safetensors_library: "the safetensors library",
}


def bytes_read():
    """What Linux counts for read calls, which leaves out mapped files. None elsewhere."""
    counters = Path("/proc/self/io")
    return int(counters.read_text().split()[1]) if counters.exists() else None


@pytest.mark.parametrize("load", WAYS)
def test_load_one_layer(record, folder, load):
    assert sum(array.nbytes for array in load(folder).values()) == 3 * DIMS * HIDDEN * 2
    before = bytes_read()
    facts = {"peak": peak_bytes(lambda: load(folder))}
    if before is not None and load is not safetensors_library:  # which maps the file
        facts["read"] = bytes_read() - before
    record(lambda: load(folder), "loading", {"way": WAYS[load]}, **facts)
