"""Read a GGUF file through llama.cpp's own package. ``mx.load`` decodes Q4_K wrongly."""

import struct
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import mlx.core as mx

_KEPT_QUANTIZED = ("Q4_0", "Q4_1", "Q8_0")  # MLX's affine mode holds these exactly
_LONGEST_SETTING = 1000  # a longer list in the header is the tokenizer's


class GGUFFile(gguf.GGUFReader):
    """A memory-mapped file, of which only the header and the tensors asked for are read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian, which gguf-convert-endian can change")
        self.by_name = {tensor.name: tensor for tensor in self.tensors}

    def settings(self) -> dict[str, Any]:
        """The model's entries in the header, in the manner of a config.json."""
        architecture = self.get_field("general.architecture")
        if architecture is None:
            # Only the first file of a split model has the entries.
            return {"model_type": None} if "split.no" in self.fields else {}
        model = architecture.contents()
        own = {k: field.contents() for k, field in self.fields.items() if k.startswith(f"{model}.")}
        return {"model_type": model, **own}

    def read(self, key: str) -> dict[str, Any]:
        """The tensor at ``key``, with its scales and offsets if it stays quantized."""
        tensor = self.by_name[key]
        kind = tensor.tensor_type
        if tensor.data.dtype != "uint8":  # a type that NumPy has
            return {key: tensor.data}
        if kind.name == "BF16":
            return {key: mx.array(tensor.data).view(mx.bfloat16)}
        if kind.name in _KEPT_QUANTIZED and key.endswith(".weight"):
            return _repacked(tensor)
        try:
            return {key: gguf.dequantize(tensor.data, kind)}
        except NotImplementedError as error:
            raise ValueError(
                f"Expected {key} in a type that the gguf package decodes, received {kind.name}."
            ) from error

    def _get_field_parts(self, start: int, kind: int) -> tuple[int, list, list, list]:
        """Step over the tokenizer's lists, on which the reader would spend seconds."""
        if kind == gguf.GGUFValueType.ARRAY:
            raw = self.data.data
            item, count = struct.unpack_from("<IQ", raw, start)
            end = start + struct.calcsize("<IQ")
            if count > _LONGEST_SETTING and item == gguf.GGUFValueType.STRING:
                for _ in range(count):  # each is 8 bytes of length, then its text
                    end += 8 + struct.unpack_from("<Q", raw, end)[0]
                return end - start, [], [], []
            if count > _LONGEST_SETTING and item in self.gguf_scalar_to_np:
                end += count * self.gguf_scalar_to_np[item]().itemsize
                return end - start, [], [], []
        return super()._get_field_parts(start, kind)


def _repacked(tensor: gguf.ReaderTensor) -> Any:
    """MLX packs the blocks its own way, but reads only whole files. So it gets a file of one."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "tensor.gguf")
        writer = gguf.GGUFWriter(path, arch="none")
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return mx.load(path)
