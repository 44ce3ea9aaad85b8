from pathlib import Path

from tests.support.ranks import run_on_two_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_ranks.py"


def test_two_ranks_give_the_unsharded_gradients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = "\n".join(run_on_two_ranks(EXAMPLE)).splitlines()
    errors = [float(line.split()[-1]) for line in lines if "error" in line]
    assert len(errors) == 2 * 6, lines
    assert max(errors) < 1e-4
