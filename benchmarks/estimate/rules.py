"""What each kind of op does on Metal. docs/benchmarks.md says where MLX's source has each rule."""

import math

from . import attention
from .costs import QUANTIZED_MATMULS
from .graph import Op
from .layouts import Layout, row_major

# These launch nothing, and hand on the buffers of their first inputs, or of their last.
PASS_FIRST = {"Copy", "Depends", "StopGradient"}
PASS_LAST = {"CustomTransforms"}
# These give another view of their input's buffer, if its layout allows.
RESHAPES = {"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"}
VIEWS = RESHAPES | {
    "Broadcast",
    "BroadcastAxes",
    "Contiguous",
    "Slice",
    "Split",
    "Transpose",
    "View",
}

ELEMENTWISE = {
    *("Abs", "Add", "AsType", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Ceil", "Cos", "Divide"),
    *("Equal", "Erf", "Exp", "Floor", "Greater", "GreaterEqual", "LeftShift", "Less", "LessEqual"),
    *("Log", "Log1p", "Log2", "LogAddExp", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum"),
    *("Minimum", "Multiply", "Negative", "NotEqual", "Power", "Remainder", "RightShift", "Round"),
    *("Rsqrt", "Select", "Sigmoid", "Sign", "Sin", "Sqrt", "Square", "Subtract", "Tanh"),
}
MATMULS = {"AddMM", "GatherMM", "Matmul", "SegmentedMM"}
GATHERS = {"DynamicSlice", "Gather", "GatherAxis"}
# These may write over their first input, or over any. All others allocate, elementwise ops aside.
OVERWRITE_FIRST = {"CrossEntropyVJP", "CumSum", "RMSNorm", "RoPE", "Softmax"}
OVERWRITE_ANY = {"RMSNormVJP"}
READ_ROWS = {
    *("AttentionVJP", "CrossEntropy", "CrossEntropyVJP", "CustomKernel", "LogSumExp", "RMSNorm"),
    *("RMSNormVJP", "Softmax"),
}


def is_elementwise(kind: str) -> bool:
    return kind in ELEMENTWISE or kind.startswith("Compiled")


def is_update(kind: str) -> bool:
    """Whether it writes its last input into a part of its first, which it copies if it must."""
    return kind.startswith("Scatter") or kind.endswith("SliceUpdate")


def view_layout(op: Op, source: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The layout of an output of one of the ``VIEWS``, or None if it takes a copy."""
    if op.kind in RESHAPES:
        return source.reshaped(shape)
    if op.kind == "Transpose":
        return source.transposed(op.arguments)
    if op.kind in ("Slice", "Split"):
        return source.sliced(shape, op.arguments)
    if op.kind in ("Broadcast", "BroadcastAxes"):
        return source.broadcast(shape)
    return row_major(shape) if source.is_row_major() else None


def must_copy(kind: str, position: int, layout: Layout) -> bool:
    """Whether the op first makes a row-major copy of the input at ``position``."""
    if kind in MATMULS:
        return position < 2 and not layout.is_matrix()
    if kind in QUANTIZED_MATMULS:
        return position == 0 and not layout.is_row_major()
    if kind == "RoPE" and len(layout.shape) == 4:  # it also reads tokens of whole heads in place
        return not (layout.is_row_major() or layout.transposed([0, 2, 1, 3]).is_row_major())
    return kind in READ_ROWS and not layout.is_row_major()


def overwritable(op: Op) -> int:
    """How many of the op's leading inputs it may write over, if nothing else holds them."""
    if is_elementwise(op.kind) or op.kind in OVERWRITE_ANY:
        return len(op.inputs)
    return int(op.kind in OVERWRITE_FIRST)


def launches(op: Op) -> int:
    if op.kind == "Concatenate":
        return len(op.inputs)
    return {"Pad": 2, "RMSNormVJP": 3}.get(op.kind, 1)


def partial_sums(op: Op) -> int:
    """The elements of a matmul's float32 partial sums, if it is split along its inner axis."""
    if op.kind not in ("AddMM", "Matmul") or len(op.inputs[1].shape) != 2:
        return 0
    inner, columns = op.inputs[1].shape
    rows = math.prod(op.outputs[0].shape[:-1])

    def tiles(side: int) -> int:
        return math.ceil(rows / side) * math.ceil(columns / side)

    if min(rows, columns) <= 1 or tiles(16) > 2048 or inner < max(128, rows, columns):
        return 0
    parts = 2 ** (inner // 16 // tiles(32) - 1).bit_length()
    return min(max(2, parts), 32) * rows * columns


def flops(op: Op) -> int:
    """Those of matmuls and attention alone."""
    if op.kind == "Attention":
        return attention.forward_flops(op)
    if op.kind == "SegmentedMM":  # the segments share out one inner axis
        return 2 * math.prod(op.inputs[0].shape) * op.inputs[1].shape[-1]
    if op.kind in MATMULS or op.kind in QUANTIZED_MATMULS:
        return 2 * math.prod(op.outputs[0].shape) * op.inputs[0].shape[-1]
    return 0
