"""Turn benchmark runs into docs/results.md, docs/memory.md and docs/memory.png.

A later file replaces the same cells of an earlier one. If the files leave out any cell of
`pytest benchmarks --full`, the results are printed, and docs/ is left as it is.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import plots
from benchmarks.tables import ESTIMATED, FIT_COLUMNS, MEASURED, SUBJECT, Cell, Column, Table

ROOT = Path(__file__).parent.parent

INTRODUCTION = """\
# Benchmark results

`pytest benchmarks --full --benchmark-json run.json` gives these figures, and
`python -m benchmarks.report run.json` writes this page. [Benchmarks](benchmarks.md) has the method.
"Ours" is swiglu-mlx in the default mode. A peak leaves out the weights unless it says otherwise."""

ABOUT_ESTIMATES = """\
## Estimated for Metal

**Nothing in this part was run on a GPU.** Each step's graph is traced at full size and replayed
under [MLX's rules for Metal](benchmarks.md#the-metal-estimate). Bytes moved, FLOPs and kernel
launches are counts, not times. [Will it fit?](memory.md) adds the weights."""

CPU_CAVEAT = """\
On this CPU, MLX's half-precision and quantized matmuls are very slow, and ours avoids them. That
explains every large speed-up outside float32, and does not carry over to Metal."""

ABOUT_FIT = """\
# Will it fit?

The memory of a LoRA run on Metal, in GiB, with the weights, the adapters and Adam's state included.
These are [estimates](benchmarks.md#the-metal-estimate): nothing was measured on a GPU. Leave
room for macOS and for MLX's buffer cache.

"Ours" is `swiglu-mlx lora`. The batch is 4 rows unless a column says otherwise, and the adapters
are mlx-lm's defaults: rank 8, on the last 16 blocks. Every row has the length shown, and both
commands cut rows at 2048 tokens unless you raise `--max-seq-length`."""

HOW_TO_ESTIMATE = """\
![Estimated memory against row length](memory.png)

For other settings, run the estimate from a clone. It prints the peak above the weights:

```sh
python -m benchmarks.estimate Llama-3.2-3B --bits 4 --batch 4 --tokens 4096
```

`python -m benchmarks.report` writes this page."""


def cells_by_name(runs: list[dict[str, Any]]) -> dict[str, Cell]:
    return {
        benchmark["fullname"]: benchmark["extra_info"] | {"seconds": benchmark["stats"]["min"]}
        for run in runs
        for benchmark in run["benchmarks"]
    }


def names_of_all_cells() -> list[str]:
    command = sys.executable, "-m", "pytest", "benchmarks", "--full", "--collect-only", "-q"
    listed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    # pytest lists a benchmark that has no cells on this machine as NOTSET.
    return [line for line in listed.splitlines() if "::" in line and "NOTSET" not in line]


def rows_of(table: Table, cells: list[Cell]) -> Iterator[dict[str, str]]:
    rows: dict[tuple, dict[str, Cell]] = defaultdict(dict)
    for cell in cells:
        row, who = rows[tuple(map(tuple, cell["row"]))], cell["who"]
        row[who] = min(row.get(who, cell), cell, key=lambda form: form["seconds"])
    for labels, row in rows.items():
        for who, name in (table.row_for_each or {SUBJECT: ""}).items():
            if who in row or who == SUBJECT:
                figures = {title: _filled(fn, row, who) for title, fn in table.columns.items()}
                yield {title: str(label) for title, label in labels} | {"what runs": name} | figures


def _filled(column: Column, row: dict[str, Cell], who: str) -> str:
    try:
        return column(row, who)
    except KeyError:  # that contender cannot do this work, or was not run
        return ""


def markdown(table: Table, cells: list[Cell]) -> str:
    """The table, less its empty columns."""
    rows = list(rows_of(table, cells))
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    lines = [titles, ["---"] * len(titles), *([row[t] or "-" for t in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def sections(tables: dict[str, Table], cells: dict[str, list[Cell]]) -> Iterator[str]:
    for name, table in tables.items():
        if name in cells:
            yield from (f"### {table.title}", table.about, markdown(table, cells[name]))


def about_machine(info: dict[str, Any]) -> list[str]:
    cpu, mlx = info["cpu"], info["mlx"]
    blas = ", ".join([mlx["blas"], *mlx["settings"]])
    has_slow_matmuls = mlx["device"] == "CPU" and info["system"] == "Linux"
    return [
        f"## Measured on {'a CPU' if mlx['device'] == 'CPU' else mlx['device']}",
        f"{cpu['brand_raw']}, {cpu['count']} cores. MLX {mlx['version']}. BLAS: {blas}.",
        *[CPU_CAVEAT] * has_slow_matmuls,
    ]


def pages(cells: dict[str, list[Cell]], machine: dict[str, Any]) -> dict[str, str]:
    results = [INTRODUCTION, ABOUT_ESTIMATES, *sections(ESTIMATED, cells)]
    found = {"results.md": [*results, *about_machine(machine), *sections(MEASURED, cells)]}
    if "fit" in cells:
        table = markdown(Table("", "", FIT_COLUMNS), cells["fit"])
        found["memory.md"] = [ABOUT_FIT, table, HOW_TO_ESTIMATE]
    return {name: "\n\n".join(parts) + "\n" for name, parts in found.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="files from pytest's --benchmark-json")
    parser.add_argument("--to", type=Path, help="write in this folder, even if cells are missing")
    options = parser.parse_args(argv)
    runs = [json.loads(path.read_text()) for path in options.runs]
    found, expected = cells_by_name(runs), names_of_all_cells()
    cells = defaultdict(list)
    for name in dict.fromkeys([*expected, *found]):
        if name in found:
            cells[found[name]["table"]].append(found[name])
    written = pages(cells, runs[-1]["machine_info"])

    missing = [name for name in expected if name not in found]
    if missing and not options.to:
        print(*written.values(), sep="\n")
        note = f"docs/ is unchanged, as {len(missing)} cells are missing, such as {missing[0]}"
        print(note, file=sys.stderr)
        return
    folder = options.to or ROOT / "docs"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in written.items():
        (folder / name).write_text(text, encoding="utf-8")
    if "fit" in cells:
        plots.memory_against_length(cells["fit"], folder / "memory.png")


if __name__ == "__main__":
    main()
