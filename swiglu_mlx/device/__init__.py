"""What the current device offers, and what pays on it. Other code asks here, not which it is."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

OPENBLAS = "libopenblas.so.0"

# With fewer rows per matrix, converting it to float32 can cost more than BLAS saves.
MIN_ROWS_TO_WIDEN = 4
MIN_ROWS_TO_DEQUANTIZE = 32
MIN_EVAL_TOKENS = 32  # fewer is decoding, where our Python would show
MIN_FLOAT32_EVAL_TOKENS = 256
MIN_SIZE_FOR_TABLE = 2**15


class Traits(NamedTuple):
    """The values that differ between kinds of device."""

    min_tile_elements: int
    min_mlp_tile_tokens: int
    min_head_tile_tokens: int
    trained_head_tile_ratio: int  # a tile's logits, at least, over the head's trained weights
    tiles_in_flight: int  # the device holds this many at once, so fewer tiles save nothing
    max_rank_to_double: int  # see core/low_rank.py
    float32_error: float  # how far rounding can move a deep model, as shapes change the kernels
    widest_probe: int  # memory is measured up to this many tokens; more would be slow
    peak_spread: float  # how far temporaries can pass a measured peak, by running ahead
    has_fused_loss: bool
    has_slow_matmuls: bool  # whether ours can beat MLX's own on a plain Linear


GPU = Traits(
    min_tile_elements=2**23,  # Metal keeps an estimated 1 GiB in flight, so smaller saves little
    min_mlp_tile_tokens=1024,  # each tile launches all the kernels, and reads the weights, again
    min_head_tile_tokens=256,
    trained_head_tile_ratio=4,  # each tile writes a whole gradient, and adds it to a float32 sum
    tiles_in_flight=3,  # by estimate
    max_rank_to_double=32,  # above it, the second copy would cost more than float32 does
    float32_error=5e-3,  # some GPUs multiply float32 with 10 bits of precision
    widest_probe=4096,
    peak_spread=1,
    has_fused_loss=True,
    has_slow_matmuls=False,
)
CPU = Traits(
    min_tile_elements=2**18,
    min_mlp_tile_tokens=512,
    min_head_tile_tokens=128,
    trained_head_tile_ratio=1,
    tiles_in_flight=1,
    max_rank_to_double=0,
    float32_error=1e-4,
    widest_probe=2048,
    peak_spread=1.5,
    has_fused_loss=False,
    has_slow_matmuls=True,
)


def traits() -> Traits:
    return CPU if is_cpu() else GPU


def is_cpu() -> bool:
    return gpu_backend() is None


def gpu_backend() -> str | None:
    """The back end of the current device: "metal", "cuda", or None on the CPU."""
    if mx.default_device().type == mx.DeviceType.cpu:
        return None
    return "metal" if mx.metal.is_available() else "cuda"


@cache
def has_fast_blas() -> bool:
    """Whether MLX's float32 CPU matmul is tuned. Its Linux wheels bundle the reference BLAS,
    which any BLAS preloaded into the process overrides."""
    return sys.platform == "darwin" or hasattr(ctypes.CDLL(None), "cblas_sgemm")


def describe_blas() -> str:
    if sys.platform == "darwin":
        return "Accelerate"
    if not has_fast_blas():
        return "reference (about 50x slower; to fix: sudo apt-get install libopenblas0-pthread)"
    return "OpenBLAS" if hasattr(ctypes.CDLL(None), "openblas_get_config") else "preloaded"


def matmul_speedup(x: mx.array) -> int:
    """Roughly how many times as fast as MLX's own our matmuls are. Only float32 reaches BLAS."""
    return 16 if x.itemsize < 4 and is_cpu() and has_fast_blas() else 1


def converting_pays(x: mx.array, weight: mx.array) -> bool:
    """Whether to convert ``x`` and ``weight`` to float32 for their product."""
    is_packed = weight.dtype == mx.uint32
    if not (is_cpu() and has_fast_blas() and (is_packed or x.itemsize < 4)):
        return False
    matrices = len(weight) if weight.ndim == 3 else 1
    rows = MIN_ROWS_TO_DEQUANTIZE if is_packed else MIN_ROWS_TO_WIDEN
    return x.size >= rows * matrices * x.shape[-1]


def table_pays(x: mx.array) -> bool:
    """Whether to take the sigmoid of ``x`` from a table."""
    return x.size >= MIN_SIZE_FOR_TABLE and is_cpu()


def eval_pays(x: mx.array) -> bool:
    """Whether our matmuls and gate beat MLX's own on ``x`` in eval mode."""
    return x.ndim > 1 and x.size >= MIN_EVAL_TOKENS * x.shape[-1] and is_cpu()


def eval_pays_for_a_proof(x: mx.array, weights: list[mx.array]) -> bool:
    """Whether eval mode gains more than a proof costs. In float32, only the gate gains."""
    all_float32 = all(array.dtype == mx.float32 for array in (x, *weights))
    return not all_float32 or x.size >= MIN_FLOAT32_EVAL_TOKENS * x.shape[-1]


def only_we_can_run(experts: nn.Module) -> bool:
    """Whether these experts have half-precision weights, on which MLX's CPU back end raises."""
    weights = (part["weight"] for part in experts.modules() if "weight" in part)
    return is_cpu() and any(weight.ndim == 3 and weight.itemsize == 2 for weight in weights)
