"""The behaviour of MLX that docs/design.md relies on. A failure here may let some code go."""

import mlx.core as mx
import pytest

from swiglu_mlx.transforms.autodiff import with_vjp
from swiglu_mlx.transforms.ordering import barrier
from swiglu_mlx.transforms.randomness import current_key, next_key, replaying
from tests.support.layers import matmuls


def test_an_array_that_a_custom_function_captures_gets_a_zero_gradient():
    def scaled(x, weight):
        return with_vjp(lambda x: x * weight, lambda x, d_y: d_y * weight, x)

    assert mx.grad(scaled, (0, 1))(mx.array(2.0), mx.array(3.0)) == (3, 0)


def test_compile_merges_repeated_work_unless_a_barrier_hides_it():
    def count(hide):
        return matmuls(mx.compile(lambda x: (x @ x) @ (hide([x])[0] @ x))(mx.ones((2, 2))))

    assert (count(list), count(barrier)) == (2, 3)


def test_a_custom_function_cannot_be_exported():
    with pytest.raises(Exception, match="CustomTransforms"):
        mx.export_function(lambda _: None, lambda x: barrier([x]), mx.ones(2))


def test_checkpoint_draws_new_random_numbers_for_the_backward():
    value, grad = mx.value_and_grad(mx.checkpoint(lambda x: x * mx.random.uniform()))(mx.array(1.0))
    assert value != grad


def test_next_key_is_the_key_of_the_next_draw():
    found = mx.random.uniform(key=next_key()), mx.random.uniform()
    mx.random.seed(0)
    assert found == (mx.random.uniform(), mx.random.uniform())


def test_replaying_repeats_draws_and_then_resumes():
    key, first = current_key(), mx.random.uniform()
    with replaying(key):
        assert mx.random.uniform() == first
    second = mx.random.uniform()
    mx.random.seed(0)
    assert (first, second) == (mx.random.uniform(), mx.random.uniform())
