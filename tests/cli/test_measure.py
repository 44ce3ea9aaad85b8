import mlx.core as mx
import pytest

from swiglu_mlx.cli.measure import peak_bytes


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
