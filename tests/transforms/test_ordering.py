import mlx.core as mx

from swiglu_mlx.transforms.ordering import other_gradients_first


def test_d_x_survives_a_vmap_over_only_one_group():
    def line(x, offset, slope):
        x, ([slope], [offset]) = other_gradients_first(x, [slope], [offset])
        return x * slope + offset

    def total(x, offset):
        return mx.vmap(lambda slope: line(x, offset, slope))(mx.array([2.0, 3.0])).sum()

    assert mx.grad(total, (0, 1))(mx.array(1.0), mx.array(1.0)) == (5, 2)
