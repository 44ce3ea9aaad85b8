"""Open a mapping, a file or a Hugging Face folder without reading its tensors."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

Weights = Mapping[str, Any] | str | os.PathLike[str]

_FORMATS = (".safetensors", ".npz", ".gguf")
_NO_PICKLES = (
    "Pickled files (.bin, .pt, .pth) are never opened: pass the dict from "
    "torch.load(path, weights_only=True)."
)


class Checkpoint(NamedTuple):
    tensors: Mapping[str, Any]
    config: dict[str, Any]  # a folder's config.json, or empty


def open_checkpoint(weights: Weights) -> Checkpoint:
    if isinstance(weights, dict):  # may be nested, as Module.parameters() is
        return Checkpoint(dict(tree_flatten(weights, is_leaf=_is_leaf)), {})
    if isinstance(weights, Mapping):
        return Checkpoint(weights, {})
    if not isinstance(weights, (str, os.PathLike)):
        raise TypeError(
            "Expected weights to be a mapping of names to arrays, such as module.state_dict(), "
            f"or a path, received {type(weights).__name__}."
        )
    path = Path(weights).expanduser()
    if not path.is_dir():
        return Checkpoint(_open_file(path), {})
    config = path / "config.json"
    return Checkpoint(_open_folder(path), _read_json(config) if config.exists() else {})


def as_mlx(key: str, value: Any) -> mx.array:
    """``value`` with the same bits. NumPy's and PyTorch's memory is copied."""
    if isinstance(value, mx.array):
        return value
    expected = f"Expected {key} to be an MLX, NumPy or PyTorch array"
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu().contiguous()
        else:  # MLX takes neither negative strides nor a foreign byte order
            value = value.astype(value.dtype.newbyteorder("="), order="C", copy=False)
        # Unless it is named, MLX narrows float64 to float32.
        return mx.array(value, mx.float64 if str(value.dtype).endswith("float64") else None)
    except AttributeError as error:
        raise TypeError(f"{expected}, received {type(value).__name__}.") from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{expected} that MLX can hold, received one of {value.dtype}: {error}"
        ) from error


class _Shards(Mapping[str, mx.array]):
    """The tensors that an index lists. A shard is opened when one of its tensors is asked for."""

    def __init__(self, index: Path) -> None:
        files = _read_json(index).get("weight_map")
        if not (isinstance(files, dict) and all(isinstance(f, str) for f in files.values())):
            raise ValueError(f'Expected {index} to have a "weight_map" of keys to file names.')
        self._index, self._files, self._open = index, files, cache(_open_file)

    def __getitem__(self, key: str) -> mx.array:
        path = self._index.parent / self._files[key]
        if key not in self._open(path):
            raise ValueError(
                f"Expected {key} in {path}, as {self._index.name} says, but it is not."
            )
        return self._open(path)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _open_folder(folder: Path) -> Mapping[str, mx.array]:
    # The whole file comes first, as in transformers: a conversion may leave an old index behind.
    if (whole := folder / "model.safetensors").exists():
        return _open_file(whole)
    if (index := folder / "model.safetensors.index.json").exists():
        return _Shards(index)
    paths = sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves "._name" files on other disks
    if not paths:
        raise FileNotFoundError(f"Expected .safetensors files in {folder}. {_NO_PICKLES}")
    tensors: dict[str, mx.array] = {}
    for path in paths:
        shard = _open_file(path)
        if repeated := tensors.keys() & shard.keys():
            raise ValueError(
                f"Expected each key once in {folder}, received {min(repeated)} again in "
                f"{path.name}. Pass the path of one file."
            )
        tensors |= shard
    return tensors


def _open_file(path: Path) -> dict[str, mx.array]:
    if not path.exists():
        raise FileNotFoundError(f"Expected a local checkpoint at {path}, but there is none.")
    if path.suffix not in _FORMATS:
        raise ValueError(
            f"Expected a folder or a {', '.join(_FORMATS)} file, received {path}. {_NO_PICKLES}"
        )
    try:
        tensors = mx.load(str(path))
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path}. It may be truncated, be a Git LFS pointer, or hold a dtype that "
            f"MLX does not read: {error}"
        ) from error
    assert isinstance(tensors, dict)  # as it is for each of these formats
    return tensors


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"Expected a JSON object in {path}, received {type(content).__name__}.")
    return content


def _is_leaf(node: Any) -> bool:
    return not any(isinstance(item, dict) for item in (node if isinstance(node, list) else [node]))
