"""Record the ops that a function would run, without running them."""

import ctypes
import json
import subprocess
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from swiglu_mlx.transforms.trees import arrays_in

# The ops that only a GPU has. ``stand_in`` puts one in a graph on any device.
STAND_INS = (
    *("Attention", "AttentionVJP", "CrossEntropy", "CrossEntropyVJP", "RMSNorm", "RMSNormVJP"),
    *("CustomKernel", "Dequantize", "RoPE"),
)


class Array(NamedTuple):
    id: int
    itemsize: int
    shape: tuple[int, ...]


class Op(NamedTuple):
    kind: str
    own_output: int  # the id of the output that stands for the op. The others are its siblings.
    inputs: list[Array]
    outputs: list[Array]
    arguments: list[int]  # the axes of a Transpose, or the steps of a Slice


class Tape(NamedTuple):
    """What one call of ``mx.eval`` would run."""

    ops: list[Op]
    held: set[int]  # the ids of the arrays that are still held afterwards
    freed: dict[int, int]  # the bytes that an array of an earlier tape frees, by its id


def record(fn: Callable[..., Any], *args: Any) -> Tape:
    """The ops of ``fn(*args)``."""
    return read_tape(pretend_eval(fn(*args)))


def pretend_eval(*trees: Any) -> bytes:
    """Make these arrays look evaluated, as zeros that take no memory. Returns the tape's text."""
    arrays = arrays_in(trees)
    # nanobind keeps the offset of the C++ object just after the 16 bytes of Python's header.
    addresses = [id(array) + ctypes.c_int32.from_address(id(array) + 16).value for array in arrays]
    return _library().tape((ctypes.c_void_p * len(arrays))(*addresses), len(arrays))


def read_tape(text: bytes) -> Tape:
    ops, held, freed = json.loads(text)
    return Tape([_read_op(*op) for op in ops], set(held), dict(freed))


def keep(id: int, owner: int, size: int) -> None:
    """While that array of the latest tape is held, count the buffer of ``owner`` as in use."""
    _library().keep(id, owner, size)


def forget_kept() -> None:
    _library().forget_kept()


def kept_bytes() -> int:
    return _library().kept_bytes()


def stand_in(
    kind: str, inputs: list[mx.array], shapes: list[Any], dtypes: list[mx.Dtype]
) -> list[mx.array]:
    """The outputs of an op that is opaque to ``mx.compile``, and is recorded as ``kind``."""
    blanks = [
        mx.broadcast_to(mx.array(0, dtype), shape)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    label = mx.zeros((0, STAND_INS.index(kind)))  # an empty array, whose shape names the kind
    return mx.depends(blanks, [*inputs, label])


def _read_op(kind: str, own: int, inputs: list, outputs: list, arguments: list[int]) -> Op:
    inputs, outputs = (
        [Array(id, itemsize, tuple(shape)) for id, itemsize, shape in arrays]
        for arrays in (inputs, outputs)
    )
    if kind == "Depends" and inputs[-1].shape[:-1] == (0,):
        kind, inputs = STAND_INS[inputs[-1].shape[-1]], inputs[len(outputs) : -1]
    return Op(kind, own, inputs, outputs, arguments)


@cache
def _library() -> ctypes.CDLL:
    """tape.cpp, built once against the installed MLX."""
    home, source = Path(mx.__file__).parent, Path(__file__).with_name("tape.cpp")
    name = f"tape-{mx.__version__}-{zlib.crc32(source.read_bytes()):x}.so"
    built = source.parent / "__pycache__" / name
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        flags = "-std=c++20", "-O2", "-shared", "-fPIC", f"-I{home}/include"
        link = f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lmlx"
        subprocess.run(["c++", *flags, source, *link, "-o", built], check=True)
    library = ctypes.CDLL(str(built))
    library.tape.restype = ctypes.c_char_p
    library.keep.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_size_t
    library.kept_bytes.restype = ctypes.c_size_t
    return library
