"""The gated MLP in training. Start with backward.py."""
