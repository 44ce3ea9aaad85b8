"""The one reader and the one writer, between any layout and the layer's own."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..transforms.autodiff import is_floating
from .keys import layer_keys
from .layouts import LAYOUTS, Layout
from .sources import Checkpoint, as_mlx

Arrays = dict[str, mx.array]
Tree = dict[str, Arrays]  # by projection, then by field, such as "weight"

# MLX's modes of quantization, by group size and bits.
_AFFINE_MODES = {(size, bits): "affine" for size in (32, 64, 128) for bits in (2, 3, 4, 5, 6, 8)}
_FLOAT_MODES = {(32, 4): "mxfp4", (16, 4): "nvfp4", (32, 8): "mxfp8"}


class Spec(NamedTuple):
    """All that a linear module and its arrays must agree on."""

    inputs: int
    outputs: int
    bias: bool
    quantization: dict[str, Any] | None  # group_size, bits and mode


def from_layout(source: Checkpoint, layout: Layout, prefix: str) -> tuple[Tree, dict[str, Spec]]:
    """The checked parameters of a layer, not yet evaluated, and each projection's spec."""
    stored: Tree = {name: {} for name in layout.names.values()}
    for wanted in layer_keys(source.keys, layout, prefix):
        for key, tensor in source.read(wanted).items():
            name, field = key.removeprefix(prefix).rsplit(".", 1)
            stored[name][field] = as_mlx(key, tensor)
    try:
        specs = _specs(stored, layout, prefix)
    except ValueError as error:
        raise ValueError(f"{error}{_layouts_that_fit(stored, layout)}") from None
    rows = layout.fused_rows(specs["gate_proj"].outputs) if layout.fused else {}

    def convert(role: str, field: str, array: mx.array) -> mx.array:
        if layout.transposed:
            array = array.flatten() if field == "bias" else array.T
        return mx.contiguous(array[rows[role]] if role in rows else array)

    with _on_capable_device(stored.values()):
        return {
            role: {field: convert(role, field, array) for field, array in stored[name].items()}
            for role, name in layout.names.items()
        }, specs


def to_layout(params: Tree, layout: Layout, prefix: str) -> Arrays:
    """The inverse of ``from_layout``."""
    stored = {name: params[role] for role, name in layout.names.items()}
    _check_orientation(stored, layout)

    def convert(field: str, array: mx.array) -> mx.array:
        if layout.transposed:
            array = array[None] if field == "bias" else array.T
        return mx.contiguous(array)

    with _on_capable_device(params.values()):
        if layout.fused:
            stored[layout.gate] = _fuse(params["gate_proj"], params["up_proj"], layout)
        return {
            f"{prefix}{name}.{field}": convert(field, array)
            for name, arrays in stored.items()
            for field, array in arrays.items()
        }


def _fuse(gate: Arrays, up: Arrays, layout: Layout) -> Arrays:
    kinds = [{field: (a.shape, a.dtype) for field, a in arrays.items()} for arrays in (gate, up)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"Expected gate_proj and up_proj to be stored alike, as {layout} fuses them, "
            f"received {kinds[0]} and {kinds[1]}."
        )
    first, second = (up, gate) if layout.up_first else (gate, up)
    axis = 1 if layout.interleaved else 0
    return {field: mx.stack([first[field], second[field]], axis).flatten(0, 1) for field in gate}


def _specs(stored: Tree, layout: Layout, prefix: str) -> dict[str, Spec]:
    """Each projection's spec, if the stored arrays make up a layer. The gate sets the sizes."""
    _check_orientation(stored, layout)
    shapes = {}
    for name, arrays in stored.items():
        weight = arrays["weight"]
        if weight.ndim != 2 or weight.size == 0:
            experts = " Slice one expert out of a stack." if weight.ndim == 3 else ""
            raise ValueError(
                f"Expected {prefix}{name}.weight to be a matrix, received {weight.shape}.{experts}"
            )
        shapes[name] = weight.shape[::-1] if layout.transposed else weight.shape
    width, dims = shapes[layout.gate]
    if "scales" in stored[layout.gate]:  # its columns are packed
        dims = shapes[layout.down][0]
    if layout.fused and width % 2:
        raise ValueError(
            f"Expected an even number of outputs in {prefix}{layout.gate}.weight, which holds "
            f"both gate and up, received an odd {width}."
        )
    hidden = width // 2 if layout.fused else width

    def spec(name: str, inputs: int, outputs: int) -> Spec:
        return _spec(stored[name], prefix + name, inputs, outputs, layout.transposed)

    return {
        "gate_proj": spec(layout.gate, dims, width)._replace(outputs=hidden),
        "up_proj": spec(layout.up, dims, width)._replace(outputs=hidden),
        "down_proj": spec(layout.down, hidden, dims),
    }


def _spec(arrays: Arrays, name: str, inputs: int, outputs: int, transposed: bool) -> Spec:
    quantization = _quantization(arrays, name, inputs, outputs) if "scales" in arrays else None
    allowed: dict[str, list[tuple[int, ...]]] = {
        "weight": [(inputs, outputs) if transposed else (outputs, inputs)],
        "bias": [(outputs,), (1, outputs)] if transposed else [(outputs,)],
    }
    for field, array in arrays.items():
        if quantization and field != "bias":
            continue
        if array.shape not in allowed[field]:
            raise ValueError(
                f"Expected {name}.{field} of shape {' or '.join(map(str, allowed[field]))}, to go "
                f"with the gate's weight, received {array.shape}."
            )
        if not is_floating(array):
            raise ValueError(
                f"Expected {name}.{field} to be floating point, or quantized by MLX with scales "
                f"beside it, received {array.dtype}."
            )
    return Spec(inputs, outputs, "bias" in arrays, quantization)


def _quantization(arrays: Arrays, name: str, inputs: int, outputs: int) -> dict[str, Any]:
    """The format of packed arrays. Given the number of inputs, their shapes allow only one."""
    weight, scales, biases = arrays["weight"], arrays["scales"], arrays.get("biases")
    formats = {}
    if biases is None and scales.dtype == mx.uint8:
        formats = _FLOAT_MODES
    elif biases is not None and is_floating(scales):
        alike = (biases.shape, biases.dtype) == (scales.shape, scales.dtype)
        formats = _AFFINE_MODES if alike else {}
    for (group_size, bits), mode in formats.items():
        shapes = (outputs, inputs * bits / 32), (outputs, inputs / group_size)
        if weight.dtype == mx.uint32 and (weight.shape, scales.shape) == shapes:
            return {"group_size": group_size, "bits": bits, "mode": mode}
    received = ", ".join(f"{field} {a.shape} of {a.dtype}" for field, a in arrays.items())
    raise ValueError(
        f"Expected {name} to be a ({outputs}, {inputs}) matrix as mx.quantize packs it, with "
        f"biases beside any floating-point scales, received {received}."
    )


def _check_orientation(stored: Tree, layout: Layout) -> None:
    if layout.transposed and any("scales" in arrays for arrays in stored.values()):
        raise ValueError(
            f"Expected a layout of (out, in) weights, as quantized ones are, received {layout}."
        )


def _layouts_that_fit(stored: Tree, layout: Layout) -> str:
    """A hint at the layouts with the same names under which the shapes do fit."""
    flipped = replace(layout, transposed=not layout.transposed)
    fits = []
    for label, other in (*LAYOUTS.items(), (flipped, flipped)):
        if set(other.names.values()) == stored.keys():
            with suppress(ValueError):
                _specs(stored, other, "")
                fits.append(repr(label))
    return f" The shapes fit layout={' or '.join(fits)}." if fits else ""


def _on_capable_device(projections: Iterable[Arrays]) -> AbstractContextManager[Any]:
    # A GPU refuses even to slice float64.
    wide = any(array.dtype == mx.float64 for arrays in projections for array in arrays.values())
    return mx.stream(mx.cpu) if wide else nullcontext()
