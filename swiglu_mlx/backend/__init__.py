"""What MLX does not promise or does oddly, and what each device needs."""
