"""The benchmarks' count of the peers' memory, and their summary."""

import pytest

from benchmarks import peers, summary
from benchmarks.workloads import Case

CASE = Case("full", "float32", tokens=512, dims=8, hidden=256)
HIDDEN_BYTES = 4 * CASE.tokens * CASE.hidden


@pytest.mark.skipif(peers.TORCH_DEVICE != "cpu", reason="PyTorch's memory is counted on a CPU")
def test_pytorch_holds_the_gate_its_silu_up_and_their_product():
    memory = peers.torch_peer("torch", CASE, compiled=False, training=True).memory()
    assert memory["held"] == pytest.approx(4 * HIDDEN_BYTES, rel=0.01)
    assert memory["peak"] > memory["held"]


def test_numpys_arrays_are_counted():
    memory = peers.numpy_peer(CASE, training=True).memory()
    assert 3 * HIDDEN_BYTES < memory["held"] < memory["peak"]


def test_the_summary_shows_each_contenders_faster_form_and_only_the_layer():
    cell = {"table": "train", "row": [("work", "dense")], "who": "ours"}
    lines = summary.lines(
        [
            cell | {"seconds": 0.003, "held": 2**20, "peak": 4 * 2**20},
            cell | {"seconds": 0.002, "held": 2**20, "peak": 5 * 2**20},
            cell | {"who": "torch", "seconds": 0.25, "held": None, "peak": None},
            cell | {"table": "start-up", "seconds": 0.001},
        ]
    )
    assert [line.split()[1:] for line in lines if "dense" in line] == [
        ["2.00", "250"],
        ["1.00"],
        ["5.00"],
    ]
