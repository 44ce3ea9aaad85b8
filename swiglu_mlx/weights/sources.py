"""Open a mapping, a file or a Hugging Face folder, and find its config, without reading tensors."""

import json
import os
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from .config import NO_CONFIG, Config

Weights = Mapping[str, Any] | str | os.PathLike[str]

_FORMATS = (".safetensors", ".npz", ".gguf")
_NO_PICKLES = (
    "Pickled files (.bin, .pt, .pth) are never opened: pass the dict from "
    "torch.load(path, weights_only=True)."
)


class Checkpoint(NamedTuple):
    keys: Collection[str]
    read: Callable[[str], dict[str, Any]]  # the tensor at a key, with any that it unpacks into
    config: Config


def open_checkpoint(weights: Weights) -> Checkpoint:
    if isinstance(weights, dict):  # may be nested, as Module.parameters() is
        weights = dict(tree_flatten(weights, is_leaf=_is_leaf))
    if isinstance(weights, Mapping):
        return _of_mapping(weights, NO_CONFIG)
    if not isinstance(weights, (str, os.PathLike)):
        raise TypeError(
            "Expected weights to be a mapping of names to arrays, such as module.state_dict(), "
            f"or a path, received {type(weights).__name__}."
        )
    path = Path(weights).expanduser()
    if path.is_dir():
        return _open_folder(path)
    if path.suffix == ".gguf":
        return _open_gguf(path)
    return _of_mapping(_load(path), _config_beside(path))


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


def _of_mapping(tensors: Mapping[str, Any], config: Config) -> Checkpoint:
    return Checkpoint(tensors.keys(), lambda key: {key: tensors[key]}, config)


def _open_gguf(path: Path) -> Checkpoint:
    from .gguf_file import GGUFFile  # gguf takes longer to import than this whole package

    with _reading(path):
        file = GGUFFile(path)
        settings = file.settings()
    header = Config(f"the header of {path} (architecture {settings.get('model_type')})", settings)
    return Checkpoint(file.by_name, file.read, header if settings else _config_beside(path))


def _open_folder(folder: Path) -> Checkpoint:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    # The whole file comes first, as in transformers: a conversion may leave an old index behind.
    if os.path.lexists(whole):
        return open_checkpoint(whole)
    if index.exists():
        return _open_shards(index)
    paths = sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves "._name" files on other disks
    if not paths:
        raise FileNotFoundError(
            f"Expected .safetensors files in {folder}, or the path of a file. {_NO_PICKLES}"
        )
    tensors: dict[str, mx.array] = {}
    for path in paths:
        shard = _load(path)
        if repeated := tensors.keys() & shard.keys():
            raise ValueError(
                f"Expected each key once in {folder}, received {min(repeated)} again in "
                f"{path.name}. Pass the path of one file."
            )
        tensors |= shard
    return _of_mapping(tensors, _config_beside(paths[0]))


def _open_shards(index: Path) -> Checkpoint:
    files = _read_json(index).get("weight_map")
    if not (isinstance(files, dict) and all(isinstance(name, str) for name in files.values())):
        raise ValueError(f'Expected {index} to have a "weight_map" of keys to file names.')
    load_once = cache(_load)

    def read(key: str) -> dict[str, mx.array]:
        path = index.parent / files[key]
        if key not in load_once(path):
            raise ValueError(f"Expected {key} in {path}, as {index.name} says, but it is not.")
        return {key: load_once(path)[key]}

    return Checkpoint(files, read, _config_beside(index))


def _load(path: Path) -> Any:
    """A file's tensors by name. MLX reads each when it is first needed."""
    with _reading(path):
        return mx.load(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn each library's way of failing on a file into an error that names the cause."""
    if not path.exists():
        raise FileNotFoundError(f"Expected a local checkpoint at {path}, but there is none.")
    if path.suffix not in _FORMATS:
        raise ValueError(
            f"Expected a folder or a {', '.join(_FORMATS)} file, received {path}. {_NO_PICKLES}"
        )
    try:
        yield
    except (LookupError, OverflowError, RuntimeError, ValueError, struct.error) as error:
        raise ValueError(
            f"Cannot read {path}. It may be truncated, be a Git LFS pointer, or hold a type that "
            f"is not supported: {error}"
        ) from error


def _config_beside(file: Path) -> Config:
    """The config.json beside ``file``, or else beside what it links to."""
    path = file.with_name("config.json")
    if not os.path.lexists(path):
        # One link at a time: in the Hugging Face cache the last leads away from the config.
        return _config_beside(file.parent / file.readlink()) if file.is_symlink() else NO_CONFIG
    try:
        return Config(str(path), _read_json(path))
    except (OSError, ValueError) as error:
        return Config(f"a config that does not open ({error})", None)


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
