"""Everything that knows mlx-lm's models."""
