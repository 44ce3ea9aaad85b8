"""The sizes of a ``SwiGLU``, and its ``state_dict()`` as NumPy arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, int]]


def weight_shapes(dims: int, hidden_dims: int | None) -> Shapes:
    """Each projection's (outputs, inputs). The hidden width is Llama's unless it is given."""
    if hidden_dims is None:
        hidden_dims = 256 * math.ceil(8 * dims // 3 / 256)
    widening = hidden_dims, dims
    return {"gate_proj": widening, "up_proj": widening, "down_proj": widening[::-1]}


def unquantized_arrays(state: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """``state`` with MLX's arrays as NumPy's, and each quantized weight decoded."""
    arrays = {name: _from_mlx(array) for name, array in state.items()}
    for name, (_, inputs) in shapes.items():
        if f"{name}.scales" not in arrays:
            continue
        if f"{name}.biases" not in arrays:
            raise ValueError(f"Expected {name}.biases: only affine quantization can be decoded.")
        scales, offsets = arrays.pop(f"{name}.scales"), arrays.pop(f"{name}.biases")
        codes = unpack(arrays[f"{name}.weight"], inputs).astype(scales.dtype)
        groups = scales[..., None] * codes.reshape(*scales.shape, -1) + offsets[..., None]
        arrays[f"{name}.weight"] = groups.reshape(codes.shape)
    return arrays


def unpack(words: np.ndarray, width: int) -> np.ndarray:
    """The ``width`` codes in each row of ``words``, which is a little-endian stream of bits."""
    stream = np.unpackbits(words.astype("<u4").view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(stream.reshape(len(words), width, -1), axis=-1, bitorder="little")[..., 0]


def _from_mlx(array: Any) -> Any:
    """Half precision is widened, which is exact, as NumPy has no bfloat16."""
    if not hasattr(array, "__array_namespace__"):  # a PyTorch tensor
        return array
    if array.itemsize == 2:
        array = array.astype(array.__array_namespace__().float32)
    return np.array(array)
