"""Build kernel sources with the host's compilers, many in one run."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.host_gpu.sources import PRELUDE, every_source

# Runs the threads of one row of the grid.
_RUNNER = """
extern "C" void run_{index}(void** buffers, unsigned width, unsigned y, unsigned block) {{
  for (unsigned x = 0; x < width; ++x) {{
#ifdef CUDA
    blockIdx = {{x / block, y, 0}}, blockDim = {{block, 1, 1}}, threadIdx = {{x % block, 0, 0}};
#endif
    kernel_{index}::{entry}({arguments});
  }}
}}
"""


def runner(source):
    """``run(buffers, width, row, block)`` for a source. RuntimeError if it does not build."""
    return _usual_runners(source.backend).get(source) or _built((source,))[source]


def type_check(sources):
    """Check Metal sources as C++ for OpenCL. RuntimeError if an address space or type is wrong."""
    command = ["clang", "-x", "clcpp", "-cl-std=clc++", "-target", "spir64", "-cl-no-stdinc"]
    command += ["-fsyntax-only", "-Wall", "-Wno-unused", "-Werror"]
    if not _works(command):
        pytest.skip("needs a clang that knows C++ for OpenCL")
    _compile(command, _joined(sources))


@cache
def _usual_runners(backend):
    return _built(tuple(every_source(backend)))


@cache
def _built(sources):
    if not _works(["g++", "-x", "c++", "-std=c++17", "-fsyntax-only"]):
        pytest.skip("needs g++ to run the kernels on the host")
    text = _joined(sources)
    for index, source in enumerate(sources):
        arguments = [f"({c_type}*)buffers[{i}]" for i, c_type in enumerate(source.buffers)]
        arguments += ["uint3{x, y, 0}"] * (source.backend == "metal")
        text += _RUNNER.format(index=index, entry=source.entry, arguments=", ".join(arguments))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "kernels.so"))
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-D{sources[0].backend.upper()}"]
        _compile(["g++", "-x", "c++", *flags, "-o", path], text)
        library = ctypes.CDLL(path)
    return {source: library[f"run_{index}"] for index, source in enumerate(sources)}


def _joined(sources):
    return PRELUDE.read_text() + "".join(
        f"namespace kernel_{index} {{\n{source.without_attributes()}\n}}\n"
        for index, source in enumerate(sources)
    )


def _works(command):
    """Try it on an empty file: a Mac has a g++ command even with no compiler installed."""
    return shutil.which(command[0]) and _run(command, "").returncode == 0


def _compile(command, text):
    if (result := _run(command, text)).returncode:
        raise RuntimeError(result.stderr)


def _run(command, text):
    return subprocess.run([*command, "-"], input=text, capture_output=True, text=True)
