"""How the tests judge error."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten


def to_numpy(array):
    """An MLX or NumPy array as a NumPy array, in float64 if it is floating."""
    if isinstance(array, mx.array) and array.dtype == mx.bfloat16:  # NumPy has no such dtype
        array = array.astype(mx.float32)
    array = np.array(array)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def rms_error(found, expected):
    """The root-mean-square error, over the root-mean-square of the expected values."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def worst_error(found, expected):
    """The largest error of any entry, over the largest expected entry."""
    return np.abs(found - expected).max() / np.abs(expected).max()


def error_of(found, expected):
    """The larger of the two errors: one wrong entry shows, and so do many slightly wrong ones."""
    return np.maximum(rms_error(found, expected), worst_error(found, expected))


def assert_close(found, expected, tolerance=2e-5, *, allow_zeros=False):
    """Each array in a tree of MLX or NumPy arrays is within ``tolerance`` of its counterpart.

    Paths and shapes must match, and dtypes too where both arrays are MLX's. NaN never passes.
    An expected array of zeros tests nothing, so it is refused. With ``allow_zeros`` it must be
    matched exactly, and some other array must still be non-zero.
    """
    found, expected = dict(tree_flatten(found)), dict(tree_flatten(expected))
    assert found.keys() == expected.keys(), f"in one tree only: {found.keys() ^ expected.keys()}"
    compared = 0
    for path in expected:
        got, want, name = found[path], expected[path], path or "the array"
        if isinstance(got, mx.array) and isinstance(want, mx.array):
            assert got.dtype == want.dtype, f"{name} is {got.dtype}, not {want.dtype}"
        got, want = (to_numpy(array).astype(np.float64) for array in (got, want))
        assert got.shape == want.shape, f"{name} has shape {got.shape}, not {want.shape}"
        if want.any():
            error = error_of(got, want)
            assert error <= tolerance, f"{name} is off by {error:.1e}, over {tolerance:.1e}"
            compared += 1
        else:
            assert allow_zeros, f"{name} is expected to be all zeros, so it tests nothing"
            assert not got.any(), f"{name} should be all zeros"
    assert compared, "no non-zero array was compared"
