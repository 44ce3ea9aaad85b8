"""Estimate what a training step of a full-size model costs on Metal. Nothing here is measured."""
