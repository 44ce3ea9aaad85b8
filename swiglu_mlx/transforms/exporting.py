"""Say what to do when a training step is exported. MLX's own error only names an op."""

import dis
import sys
from types import FrameType

_EXPORT = "export_function"


def refuse_export() -> None:
    if is_exporting():
        raise ValueError(
            "The lean backward pass cannot be exported. Call eval() on the model first; "
            "in place of swiglu(gate, up), write nn.silu(gate) * up."
        )


def is_exporting() -> bool:
    """Whether ``mx.export_function`` is tracing this call. MLX does not say, but the stack does."""
    frame: FrameType | None = sys._getframe()
    while frame and not (_EXPORT in frame.f_code.co_names and _is_calling_export(frame)):
        frame = frame.f_back
    return frame is not None


def _is_calling_export(frame: FrameType) -> bool:
    """Whether the expression that ``frame`` is evaluating starts with the exporter's name."""
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    starts = [step.positions and step.positions[::2] for step in steps]  # line and column
    return starts[-1] in (
        at for at, step in zip(starts, steps, strict=True) if step.argval == _EXPORT
    )
