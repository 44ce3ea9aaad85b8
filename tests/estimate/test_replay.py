"""The Metal estimate, on graphs whose cost can be worked out by hand."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.estimate import rules
from benchmarks.estimate.costs import SECONDS_PER_LAUNCH, Chip, Work
from benchmarks.estimate.graph import record
from benchmarks.estimate.layouts import row_major
from benchmarks.estimate.replay import replay
from benchmarks.estimate.stand_ins import pretend_metal
from swiglu_mlx import device

N = 64
SIZE = 4 * N * N  # of a float32 matrix


def given(*shape, dtype=mx.float32):
    """An evaluated input. The estimate takes each to be row-major, so it needs no memory."""
    array = mx.broadcast_to(mx.array(0, dtype), shape or (N, N))
    mx.eval(array)
    return array


def cost(fn, *args, **options):
    return replay(record(fn, *args), **options)


def kinds(fn, *args):
    return [kind for kind, *_ in cost(fn, *args).by_op]


def test_a_matmul():
    found = cost(mx.matmul, given(8, 16, dtype=mx.bfloat16), given(16, 32, dtype=mx.bfloat16))
    assert found.peak == 2 * 8 * 32
    assert found.total == Work(1, moved=2 * (8 * 16 + 16 * 32 + 8 * 32), flops=2 * 8 * 16 * 32)


def test_addmm_reads_its_bias_once():
    found = cost(mx.addmm, given(32), given(8, 16), given(16, 32))
    assert found.total == Work(1, 4 * (32 + 8 * 16 + 16 * 32 + 8 * 32), flops=2 * 8 * 16 * 32)


@pytest.mark.parametrize("transpose", [True, False])
def test_a_quantized_matmul_reads_packed_weights(transpose):
    packed = given(32, 128 // 8, dtype=mx.uint32), given(32, 2), given(32, 2)
    x = given(8, 128 if transpose else 32)
    found = cost(lambda: mx.quantized_matmul(x, *packed, transpose, group_size=64, bits=4))
    moved = 4 * 8 * (128 + 32) + 32 * 128 // 2 + 2 * 4 * 32 * 2
    assert found.total == Work(1, moved, flops=2 * 8 * 128 * 32)


def test_each_row_meets_only_its_own_expert():
    x, experts, indices = given(24, 1, 16), given(4, 16, 32), given(24, dtype=mx.uint32)
    forward = cost(lambda: mx.gather_mm(x, experts, rhs_indices=indices, sorted_indices=True))
    segments = given(4, 2, dtype=mx.uint32)
    weight_grads = cost(mx.segmented_mm, given(16, 24), given(24, 32), segments)
    assert forward.total.flops == weight_grads.total.flops == 2 * 24 * 16 * 32


def test_a_lookup_reads_only_its_rows():
    table, ids = given(1000, N), given(3, dtype=mx.int32)
    assert cost(lambda: table[ids]).total == Work(1, moved=4 * 3 + 2 * 4 * 3 * N)


def test_an_elementwise_op_overwrites_an_input_that_nothing_else_holds():
    def both_results(x):
        y = mx.exp(x)
        return y, mx.sin(y)

    assert cost(lambda x: mx.sin(mx.exp(x)), given()).peak == SIZE
    assert cost(both_results, given()).peak == 2 * SIZE
    assert cost(lambda x: mx.exp(x).astype(mx.float16), given()).peak == SIZE + SIZE // 2
    assert cost(lambda x: mx.exp(x) @ x, given()).peak == 2 * SIZE


def test_compiling_fuses_elementwise_ops():
    def chain(x):
        return mx.cos(mx.sin(mx.exp(x)))

    assert cost(chain, given()).total == Work(3, 6 * SIZE)
    assert cost(mx.compile(chain), given()).total == Work(1, 2 * SIZE)


def test_a_broadcast_takes_no_memory_and_zeros_do():
    assert cost(lambda x: mx.exp(mx.broadcast_to(x, (N, N))), given(N)).peak == 4 * N
    assert cost(lambda: mx.zeros((N, N))).peak == SIZE


def test_an_update_in_place_moves_only_its_part():
    def update(x, row):
        y = mx.exp(x)
        y[:1] = row
        return y

    found = cost(update, given(), given(1, N))
    assert (found.peak, found.total) == (SIZE, Work(2, 2 * SIZE + 2 * 4 * N))


@pytest.mark.parametrize(
    "barrier",
    [lambda y, x: mx.depends([y], [x]), lambda y, x: mx.custom_function(lambda y, _: y)(y, x)],
    ids=["depends", "custom function"],
)
def test_a_barrier_launches_nothing(barrier):
    found = cost(lambda x: barrier(mx.exp(x), x), given())
    assert (found.peak, found.total) == (SIZE, Work(1, 2 * SIZE))


@pytest.mark.parametrize(
    ("fn", "copies"),
    [
        (lambda x: x.T @ x, 0),
        (lambda x: x[:, :8] @ x[:8], 0),
        (lambda x: x[::2, ::2] @ x[: N // 2], 1),
        (lambda x: x.reshape(-1), 0),
        (lambda x: x.T.reshape(-1), 1),
        (lambda x: mx.fast.metal_kernel()([x[:8]], [(1,)], [x.dtype]), 0),
        (lambda x: mx.fast.metal_kernel()([x[:, :8]], [(1,)], [x.dtype]), 1),
    ],
)
def test_copies_of_inputs_that_are_not_contiguous(fn, copies):
    x = given()
    with pretend_metal():
        assert sum(kind.startswith("copy") for kind in kinds(fn, x)) == copies


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 0, 2).reshape(6, 4, 2, 4),
        lambda x: x.transpose(1, 0, 2).reshape(24, 8),
        lambda x: x.transpose(2, 0, 1).reshape(8, 24),
        lambda x: x[:, ::2, 1:5].reshape(12, 4),
        lambda x: x[:, :5].reshape(20, 8),
        lambda x: mx.split(x, 2, axis=-1)[1].flatten(0, 1),
        lambda x: mx.broadcast_to(x[:, None], (4, 3, 6, 8)).reshape(4, 3, 48),
    ],
)
def test_strides_are_those_that_mlx_gives(view):
    x = mx.arange(4 * 6 * 8).reshape(4, 6, 8)
    mx.eval(x)
    layout = row_major(x.shape)
    for op in record(view, x).ops:
        shape = op.outputs[0].shape
        layout = rules.view_layout(op, layout, shape) or row_major(shape)
    assert tuple(4 * stride for stride in layout.strides) == np.asarray(view(x)).strides


def matmuls(x, count):
    weight = x
    for _ in range(count):
        x = x @ weight
    return x


@pytest.mark.parametrize("in_flight", [0, 2])
def test_inputs_live_until_their_command_buffer_completes(in_flight):
    # Small ops go 51 to a command buffer. Beside their inputs lives the newest output.
    found = cost(matmuls, given(), 250, in_flight=in_flight)
    assert found.peak == (51 * (in_flight + 1) + 1) * SIZE


def test_large_ops_each_fill_a_command_buffer():
    assert cost(matmuls, given(8192, 8192), 20).peak == (11 + 1) * 4 * 8192**2


def test_no_op_counts_twice_and_a_graph_that_recurs_counts_each_time():
    x = given()
    with pretend_metal() as meter:
        y = matmuls(x, 5)
        mx.async_eval(y)
        for _ in range(3):
            mx.eval(y, matmuls(y, 2))
    assert meter.cost().total.launches == 5 + 3 * 2


def test_mlx_counts_the_memory_that_metal_would():
    x = given()
    with pretend_metal():
        hidden = x @ x
        first, later = hidden @ x, mx.exp(hidden) @ x
        del hidden
        mx.eval(first, first.T)  # a view adds nothing, and the graph of later holds hidden
        assert (mx.get_active_memory(), mx.get_peak_memory()) == (2 * SIZE, 2 * SIZE)
        del first
        mx.reset_peak_memory()
        mx.eval(later)  # exp writes over hidden
        assert (mx.get_active_memory(), mx.get_peak_memory()) == (SIZE, 2 * SIZE)


def test_dropping_an_earlier_view_frees_nothing():
    x = given()
    with pretend_metal():
        kept = x @ x
        view = kept.T
        mx.eval(view)
        later = mx.exp(view) @ x
        del view
        mx.eval(later)
        assert (mx.get_active_memory(), mx.get_peak_memory()) == (2 * SIZE, 3 * SIZE)


def test_above_its_memory_limit_mlx_waits_for_the_gpu():
    x, size = given(8192, 8192), 4 * 8192**2
    with pretend_metal():
        mx.set_memory_limit(4 * size)
        mx.eval(matmuls(x, 20))
        assert mx.get_peak_memory() == 5 * size


def test_a_long_inner_axis_is_split_into_partial_sums():
    found = cost(mx.matmul, given(64, 1024), given(1024, 8))
    assert (found.total.launches, found.peak) == (2, (1 + 32) * 4 * 64 * 8)


def test_each_op_takes_the_time_of_its_flops_or_of_its_bytes():
    found = cost(lambda x: mx.exp(x @ x), given())
    seconds = 2 * N**3 / 1e9 + 2 * SIZE / 2e9 + 2 * SECONDS_PER_LAUNCH
    assert found.seconds(Chip(flops=1e9, quantized_flops=1, bytes=2e9)) == pytest.approx(seconds)


def test_the_order_is_breadth_first_from_the_outputs():
    tape = record(lambda x: (mx.sin(mx.exp(x)), mx.cos(mx.abs(x))), given())
    assert [op.kind for op in tape.ops] == ["Abs", "Exp", "Cos", "Sin"]


def attention_cost(queries, keys, mask="causal"):
    q, k = given(1, 2, queries, 64), given(1, 1, keys, 64)

    def loss(q):
        return mx.fast.scaled_dot_product_attention(q, k, k, scale=1.0, mask=mask).sum()

    with pretend_metal():
        return cost(mx.value_and_grad(loss), q)


def test_attention_holds_one_block_of_scores_unless_its_mask_is_an_array():
    block, all_scores = 3 * 4 * 2 * 1024**2, 4 * 2 * 4096**2
    array_mask = given(4096, 4096)
    assert block < attention_cost(4096, 4096).peak < 2 * block
    assert attention_cost(4096, 4096, array_mask).peak > all_scores


@pytest.mark.parametrize(
    ("queries", "keys", "seen", "in_blocks"),
    [(2, 2, 1 + 2, 4), (2, 5, 4 + 5, 10), (2048, 2048, 1024 * 2049, 3 * 1024**2)],
)
def test_attention_takes_two_matmuls_forward_and_five_backward(queries, keys, seen, in_blocks):
    assert attention_cost(queries, keys).total.flops == 2 * 2 * 64 * (2 * seen + 5 * in_blocks)


def test_the_pretence_ends_with_its_block():
    def state():
        return device.gpu_backend(), dict(vars(mx)), dict(vars(mx.fast))

    before = state()
    with pretend_metal():
        assert device.gpu_backend() == "metal"
        record(mx.exp, given())
    assert state() == before
