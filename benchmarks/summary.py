"""The table of the layer's time and memory that ends ``pytest benchmarks``."""

from collections import defaultdict
from typing import Any

Cell = dict[str, Any]  # what one benchmark filed, and its "seconds"

COLUMNS = {
    "ours": "ours",
    "recompute": "recompute",
    "mlx-lm": "mlx-lm",
    "torch": "PyTorch",
    "numpy": "NumPy",
}
FULL_COLUMNS = {"liger": "Liger", "floor": "matmuls"}  # which only --full runs
# Each section's title, its table, the figure that it shows, and that figure's unit.
SECTIONS = [
    ("forward and backward (ms)", "train", "seconds", 1e-3),
    ("held for the backward pass (MiB)", "train", "held", 2**20),
    ("peak of forward and backward (MiB)", "train", "peak", 2**20),
    ("forward in eval mode (ms)", "eval", "seconds", 1e-3),
    ("the gate alone (ms)", "gate", "seconds", 1e-3),
    ("the gate's kernels beside a copy (ms)", "bandwidth", "seconds", 1e-3),
]
NOTES = """\
Shapes are tokens x width x hidden. "recompute" is ours with recompute=True.
Each runs eager or compiled, whichever is faster; torch.compile needs --full.
Memory is above the weights and inputs, by each library's own count of its arrays.
A dash: PyTorch has no such 4-bit layer and NumPy no bfloat16, eval mode recomputes
nothing, and PyTorch's memory is counted only on a CPU."""


def sections(cells: list[Cell]) -> dict[str, dict[str, dict[str, str]]]:
    """The figures, by the title of their section, then row, then column."""
    found = {}
    for title, table, key, unit in SECTIONS:
        own = [cell for cell in cells if cell["table"] == table]
        present = {cell["who"] for cell in own if cell.get(key) is not None}
        columns = {who: name for who, name in (COLUMNS | FULL_COLUMNS).items() if who in present}
        if columns:
            found[title] = {
                label: {
                    name: _number(row.get(who, {}).get(key), unit) for who, name in columns.items()
                }
                for label, row in _fastest(own).items()
            }
    return found


def lines(cells: list[Cell]) -> list[str]:
    found = []
    for title, rows in sections(cells).items():
        found.append(_line(title, list(next(iter(rows.values())))))
        found += [_line(f"  {label}", list(row.values())) for label, row in rows.items()]
        found.append("")
    return [*found, NOTES] if found else []


def _fastest(cells: list[Cell]) -> dict[str, dict[str, Cell]]:
    """For each row's label, the fastest form of each contender."""
    rows: dict[str, dict[str, Cell]] = defaultdict(dict)
    for cell in cells:
        row, who = rows[", ".join(label for _, label in cell["row"])], cell["who"]
        row[who] = min(row.get(who, cell), cell, key=lambda form: form["seconds"])
    return rows


def _number(figure: float | None, unit: float) -> str:
    if figure is None:
        return "-"
    value = figure / unit
    places = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:,.{places}f}"


def _line(label: str, figures: list[str]) -> str:
    return f"{label:48}" + "".join(f"{figure:>10}" for figure in figures)
