"""Which rows run together, in what shapes. Plain Python: no model, and no wait for a GPU."""
