"""Proofs, from the ops that a module runs, that our code may stand in for its own."""
