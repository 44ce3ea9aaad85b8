"""The SwiGLU feed-forward layer for MLX, with a lean backward pass."""

__version__ = "0.3.0"

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"MLX did not load ({error}). On Linux it needs a back end: install swiglu-mlx with one "
        "of the extras [cpu], [cuda12] or [cuda13], or run: pip install 'mlx[cpu]'"
    ) from error

from .layer import SwiGLU, llama_hidden_dims, swiglu
from .lm.logprobs import token_logprobs
from .lm.loss import lm_loss
from .lm.patch import patch, unpatch
from .step import lm_value_and_grad
from .weights import Layout

__all__ = [
    "Layout",
    "SwiGLU",
    "llama_hidden_dims",
    "lm_loss",
    "lm_value_and_grad",
    "patch",
    "swiglu",
    "token_logprobs",
    "unpatch",
]
