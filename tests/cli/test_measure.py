import mlx.core as mx
import pytest

from swiglu_mlx.cli.measure import held_bytes, peak_bytes, relative_error


def memory_limit():
    limit = mx.set_memory_limit(0)
    mx.set_memory_limit(limit)
    return limit


@pytest.mark.parametrize("drained", [False, True])
def test_the_memory_limit_is_zero_only_while_a_drained_step_runs(drained):
    usual, seen = memory_limit(), []

    def step():
        seen.append(memory_limit())
        return mx.arange(2**18, dtype=mx.float32)

    assert peak_bytes(step, drained) == pytest.approx(2**20, rel=0.05)
    assert seen == [0 if drained else usual]
    assert memory_limit() == usual > 0


def test_held_and_peak_memory_count_the_right_arrays():
    x = mx.random.normal((512, 512))
    mx.eval(x)

    def step():  # the gradient needs exp(x), and not the sum with x
        return mx.value_and_grad(lambda x: (mx.exp(x) + x).sum())(x)

    assert held_bytes(step) == pytest.approx(x.nbytes, rel=0.1)
    assert peak_bytes(lambda: x + 1) == pytest.approx(x.nbytes, rel=0.1)


def test_relative_error_takes_a_tree_as_one_vector():
    expected = {"a": mx.array([3.0]), "b": [mx.array([4.0])]}
    assert relative_error({"a": mx.array([3.0]), "b": [mx.array([5.0])]}, expected) == 0.2
