"""Run mlx-lm's own code: with some of its names rebound, and with its errors in one line."""

import sys
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import mlx_lm


@contextmanager
def rebound(owner: Any, **replacements: Any) -> Iterator[None]:
    """Inside, these attributes of ``owner`` have these values."""
    with ExitStack() as undo:
        for name, value in replacements.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def refuse(reason: str) -> NoReturn:
    sys.exit(f"swiglu-mlx: {reason}.")


@contextmanager
def one_line_errors(action: str, advice: str = "") -> Iterator[None]:
    """Exit with one line if ``action`` fails. Python's development mode keeps the traceback."""
    try:
        yield
    except Exception as error:  # the hub, the files and the tokenizer each fail in many ways
        if sys.flags.dev_mode:
            raise
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 400).rstrip(".")
        sys.exit(f"swiglu-mlx: cannot {action} ({reason}). {advice}".rstrip())


def load_model(name: str, **options: Any) -> Any:
    """The model and its tokenizer."""
    advice = (
        "Give a folder with config.json and the weights, or a Hugging Face name such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct."
    )
    with one_line_errors(f"load the model {name!r}", advice):
        return mlx_lm.load(name, **options)
