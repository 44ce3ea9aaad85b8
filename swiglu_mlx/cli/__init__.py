"""The ``swiglu-mlx`` command."""
