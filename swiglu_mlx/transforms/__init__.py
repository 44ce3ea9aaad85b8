"""Helpers for MLX's transforms, each around something that it does oddly or does not promise."""
