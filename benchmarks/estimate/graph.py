"""Record the ops that a function would run, without running them."""

import ctypes
import json
import subprocess
import zlib
from collections.abc import Callable
from copy import copy
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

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


WAIT = Op("Wait", 0, [], [], [])  # mx.eval returns only when the GPU has finished


def record(fn: Callable[..., Any], *args: Any) -> list[Op]:
    """The ops of ``fn(*args)`` and of its result, in order. The last reads that result.

    Calls to ``mx.eval`` and ``mx.async_eval`` run nothing meanwhile, and only fix the order.
    """
    stages: list[tuple[list[mx.array], bool]] = []

    def note(*tree: Any, waits: bool) -> None:
        stages.append(([copy(array) for array in arrays_in(tree)], waits))

    evals = {"eval": partial(note, waits=True), "async_eval": partial(note, waits=False)}
    with mock.patch.multiple(mx, **evals):
        note(fn(*args), waits=False)
    ops = []
    _library().forget_listed_ops()
    for arrays, waits in stages:
        *work, result = (_read_op(*entry) for entry in _tape(arrays))
        ops += work + [WAIT] * waits
    return [*ops, result]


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


def _tape(arrays: list[mx.array]) -> list[Any]:
    # nanobind keeps the offset of the C++ object just after the 16 bytes of Python's header.
    addresses = [id(array) + ctypes.c_int32.from_address(id(array) + 16).value for array in arrays]
    return json.loads(_library().tape((ctypes.c_void_p * len(arrays))(*addresses), len(arrays)))


@cache
def _library() -> ctypes.CDLL:
    """tape.cpp, built once against the installed MLX."""
    home, source = Path(mx.__file__).parent, Path(__file__).with_name("tape.cpp")
    name = f"tape-{mx.__version__}-{zlib.crc32(source.read_bytes()):x}.so"
    built = source.parent / "__pycache__" / name
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        flags = "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include"
        link = f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lmlx"
        subprocess.run(["c++", *flags, source, *link, "-o", built], check=True)
    library = ctypes.CDLL(str(built))
    library.tape.restype = ctypes.c_char_p
    return library
