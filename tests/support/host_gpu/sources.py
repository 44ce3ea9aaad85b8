"""The text that MLX would hand to a GPU's compiler, had without a GPU."""

import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import mlx.core as mx

from swiglu_mlx.gate import ACTIVATIONS, kernels

PRELUDE = Path(__file__).with_name("prelude.h")
C_TYPES = {
    mx.float32: "float",
    mx.float16: "float16_t",
    mx.bfloat16: "bfloat16_t",
    mx.uint64: "uint64_t",
}
DTYPES = [mx.float32, mx.float16, mx.bfloat16]
_metal_kernel = mx.fast.metal_kernel
_sources = {}


@dataclass(frozen=True)
class Source:
    backend: str
    name: str
    text: str
    entry: str  # the function to call
    buffers: tuple[str, ...]  # the element type of each argument

    def without_attributes(self):
        """Only Apple's compiler knows ``[[kernel]]``, ``[[buffer(0)]]`` and the like."""
        return re.sub(r"\[\[.*?\]\]", "", self.text)


def source_of(backend, spec, call):
    """The source for ``mx.fast.<backend>_kernel(**spec)(**call)``."""
    # MLX's text depends on an input's size only if it is tiny.
    tiny = [array.size < kernels.MIN_SIZE for array in call["inputs"]]
    dtypes = [array.dtype for array in call["inputs"]] + call["output_dtypes"]
    key = repr([backend, spec, call["template"], dtypes, tiny])
    if key not in _sources:
        _sources[key] = _generated(backend, spec, call, dtypes)
    return _sources[key]


def _generated(backend, spec, call, dtypes):
    [(parameter, dtype)] = call["template"]
    buffers = tuple(C_TYPES[each] for each in dtypes)
    if backend == "metal":
        name, text = _exported(spec, call)
        return Source(backend, name, text, f"{name}<{C_TYPES[dtype]}>", buffers)
    # A build without CUDA does not generate its source, so the signature here is our own.
    names = [("const ", name) for name in spec["input_names"]]
    names += [("", name) for name in spec["output_names"]]
    arguments = [f"{const}{c}* {name}" for c, (const, name) in zip(buffers, names, strict=True)]
    name = f"{spec['name']}_{C_TYPES[dtype]}"
    text = (
        f"{spec['header']}void {name}({', '.join(arguments)}) {{\n"
        f"using {parameter} = {C_TYPES[dtype]};\n{spec['source']}\n}}\n"
    )
    return Source(backend, name, text, name, buffers)


def _exported(spec, call):
    # While it exports, MLX records a Metal kernel even where it could not run one.
    events = []
    mx.export_function(
        events.append,
        lambda *inputs: _metal_kernel(**spec)(**call | {"inputs": list(inputs)}),
        *(mx.zeros(array.shape, array.dtype) for array in call["inputs"]),
    )
    [kernel] = [event for event in events if event.get("name") == "CustomKernel"]
    return kernel["arguments"][:2]


def recorded_launch(backend, activation, *inputs):
    """The ``spec`` and ``call`` that our launch code gives MLX. Nothing is evaluated."""
    with (
        mock.patch.object(mx.fast, f"{backend}_kernel", lambda **spec: lambda **call: (spec, call)),
        mock.patch.object(kernels, "_build", kernels._build.__wrapped__),
    ):
        return kernels.launch(backend, activation, *inputs)


def every_source(backend):
    """One source for each activation, dtype and direction."""
    launches = (
        recorded_launch(backend, activation, *[mx.zeros(kernels.MIN_SIZE, dtype)] * inputs)
        for activation in ACTIVATIONS.values()
        for dtype in DTYPES
        for inputs in (2, 3)
    )
    return [source_of(backend, *launch) for launch in launches]
