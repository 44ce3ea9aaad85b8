import json

import pytest

from benchmarks import report

MACHINE = {
    "system": "Linux",
    "cpu": {"brand_raw": "a CPU", "count": 2},
    "mlx": {"version": "0", "device": "CPU", "blas": "OpenBLAS", "settings": []},
}


@pytest.fixture
def results(tmp_path, monkeypatch):
    """docs/results.md, in a project whose full run has the cells "ours" and "mlx-lm"."""
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr(report, "names_of_all_cells", lambda: ["ours", "mlx-lm"])
    (tmp_path / "docs").mkdir()
    (path := tmp_path / "docs" / "results.md").write_text("the full results")
    return path


def saved_run(path, seconds):
    cells = [
        {
            "fullname": who,
            "stats": {"min": value},
            "extra_info": {"table": "gate", "row": [["work", "forward"]], "who": who},
        }
        for who, value in seconds.items()
    ]
    path.write_text(json.dumps({"machine_info": MACHINE, "benchmarks": cells}))
    return str(path)


def test_a_partial_run_is_only_printed(results, tmp_path, capsys):
    report.main([saved_run(tmp_path / "run.json", {"ours": 0.002})])
    printed = capsys.readouterr()
    assert results.read_text() == "the full results"
    assert "| forward | 2.00 |" in printed.out
    assert "such as mlx-lm" in printed.err


def test_a_later_file_replaces_the_same_cell(results, tmp_path):
    first = saved_run(tmp_path / "first.json", {"ours": 0.001, "mlx-lm": 0.006})
    report.main([first, saved_run(tmp_path / "later.json", {"ours": 0.002})])
    assert "| forward | 6.00 | 2.00 | 3.00 |" in results.read_text(encoding="utf-8")
