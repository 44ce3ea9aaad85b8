from benchmarks.report import TABLES, put
from benchmarks.tables import ROOT, markdown
from benchmarks.tables.jobs import Run, least


def test_a_table_replaces_only_its_own_place(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- jobs -->\nold\n<!-- end -->\n<!-- fit -->\nkept\n<!-- end -->\n")
    put("jobs", markdown([{"a": "1"}, {"a": "2", "b": r"\1"}]), tmp_path)
    table = "| a | b |\n| --- | --- |\n| 1 |  |\n| 2 | \\1 |"
    rest = "<!-- fit -->\nkept\n<!-- end -->\n"
    assert page.read_text() == f"Before\n<!-- jobs -->\n{table}\n<!-- end -->\n{rest}"


def test_each_table_has_one_place_in_the_docs():
    docs = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert {name: docs.count(f"<!-- {name} -->\n") for name in TABLES} == dict.fromkeys(TABLES, 1)


def test_a_peer_gets_its_best_of_each_figure_among_the_settings_that_fit():
    runs = [Run(1, {"M4 Max": 5, "M5 Max": 2}, 9), None, Run(2, {"M4 Max": 4, "M5 Max": 3}, 7)]
    assert least(runs) == Run(1, {"M4 Max": 4, "M5 Max": 2}, 7)
