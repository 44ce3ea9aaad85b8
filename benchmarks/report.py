"""Turn a benchmark run into docs/results.md and its two plots.

python -m benchmarks.report run.json
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import plots
from benchmarks.workloads import Case

Record = dict[str, Any]
Row = dict[str, str]
FORMS = ("eager", "compiled")


def grouped(records: Iterable[Record], *keys: str) -> dict[tuple[Any, ...], dict[Any, Record]]:
    """For each value of ``keys``, the records by contender, and by contender and form."""
    groups: dict[tuple[Any, ...], dict[Any, Record]] = defaultdict(dict)
    for record in records:
        group = groups[tuple(record[key] for key in keys)]
        who = record.get("who")
        group[who, record.get("form")] = record
        group[who] = min(group.get(who, record), record, key=lambda r: r["seconds"])
    return groups


def ms(record: Record | None) -> str:
    if record is None:
        return "-"
    value = record["seconds"] * 1e3
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f}" if size >= 100 * 2**20 else f"{size / 2**20:.3g}"


def ratio(group: dict[Any, Record], key: str, over: Any = "mlx-lm", under: Any = "ours") -> str:
    if over not in group or under not in group:
        return "-"
    value = group[over][key] / group[under][key]
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"


def described(case: Case) -> Row:
    return {"work": f"{case.kind}, {case.dtype}", "T x D x H": " x ".join(map(str, case[2:]))}


def speed(records: list[Record]) -> Iterator[Row]:
    for (case,), group in sorted(grouped(records, "case").items(), key=lambda item: item[0][0][:2]):
        yield described(case) | {
            "ours": " / ".join(ms(group.get(("ours", form))) for form in FORMS),
            "mlx-lm": " / ".join(ms(group.get(("mlx-lm", form))) for form in FORMS),
            "speed-up": f"**{ratio(group, 'seconds')}**",
            **{who: ms(group.get(who)) for who in plots.LABELS if who not in ("ours", "mlx-lm")},
            "ours / floor": ratio(group, "seconds", "ours", "floor"),
        }


def one_layer_peak(records: list[Record]) -> Iterator[Row]:
    chosen = [r for r in records if "peak" in r and r["shape"] in ("SmolLM2-135M", "Llama-3.2-1B")]
    for (case,), group in grouped((r for r in chosen if r["form"] == "compiled"), "case").items():
        sides = [who for who in ("ours", "mlx-lm") if who in group]
        yield described(case) | {
            f"{key}, {who}": mib(group[who][key]) for key in ("held", "peak") for who in sides
        }


def per_layer(records: list[Record]) -> Iterator[Row]:
    for (case, form), group in grouped(records, "case", "form").items():
        yield described(case) | {
            "form": form,
            **{f"held, {who}": mib(group[who]["held"]) for who in ("recompute", "ours", "mlx-lm")},
            "times less held": f"**{ratio(group, 'held')}**",
            "times less slope": ratio(group, "slope"),
        }


def stack(records: list[Record]) -> Iterator[Row]:
    for (case,), group in grouped(records, "case").items():
        sides = "recompute", "ours", "checkpoint", "mlx-lm"
        yield described(case) | {
            **{who: f"{mib(group[who]['peak'])} / {ms(group[who])}" for who in sides},
            "times less": f"**{ratio(group, 'peak', 'checkpoint', 'recompute')}**",
            "speed-up": ratio(group, "seconds", "checkpoint", "recompute"),
        }


def side_by_side(records: list[Record]) -> Iterator[Row]:
    for (row,), group in grouped(records, "row").items():
        ours, stock = group["ours"], group["mlx-lm"]
        cells = {
            "": row,
            "ours": ms(ours),
            "mlx-lm": ms(stock),
            "speed-up": ratio(group, "seconds"),
        }
        if "peak" in ours:
            cells["peak, ours"], cells["peak, mlx-lm"] = mib(ours["peak"]), mib(stock["peak"])
            cells["times less"] = f"**{ratio(group, 'peak')}**"
        yield cells


def fine_tuning(records: list[Record]) -> Iterator[Row]:
    for record in records:
        yield {
            "run": f"{record['row']}, {record['who']}",
            "tokens per second": f"{record['tokens'] / record['seconds']:.1f}",
            "peak": mib(record["peak"]),
            **{f"loss {i}": f"{record['losses'][i - 1]:.3f}" for i in (1, 5, 10, 15, 20)},
        }


def traffic(records: list[Record]) -> Iterator[Row]:
    for (case,), group in grouped(records, "case").items():
        ours, stock = group["ours"], group["mlx-lm"]
        yield described(case) | {
            "matmuls": f"{ours['matmuls']} / {stock['matmuls']}",
            "other kernels": f"{ours['kernels']} / {stock['kernels']}",
            "MiB outside matmuls": f"{mib(ours['moved'])} / {mib(stock['moved'])}",
            "times fewer": f"**{ratio(group, 'moved')}**",
            "MiB in all": f"{mib(ours['moved_in_all'])} / {mib(stock['moved_in_all'])}",
        }


def listed(records: list[Record]) -> Iterator[Row]:
    for record in records:
        sizes = {key: mib(record[key]) for key in ("moved", "read", "peak") if key in record}
        yield {"": record["row"], "time": ms(record), **sizes}


SECTIONS = [
    ("Memory held per layer", "per layer", per_layer),
    ("Four layers: peak / time, and recompute against checkpoint", "stack", stack),
    ("The scale model", "scale model", side_by_side),
    ("Training step: eager / compiled", "train", speed),
    ("Training step: memory of a single layer", "train", one_layer_peak),
    ("Prefill: eager / compiled", "prefill", speed),
    ("Decode: eager / compiled", "decode", speed),
    ("Other interfaces", "interfaces", side_by_side),
    ("SmolLM2-135M-Instruct, 20 steps through the commands", "fine-tuning", fine_tuning),
    ("The GPU route: ours / mlx-lm. Counts, not timings", "traffic", traffic),
    ("The gate's kernels beside a copy", "bandwidth", listed),
    ("One layer from a sharded checkpoint", "loading", listed),
    ("Start-up", "start-up", listed),
]


def markdown(rows: list[Row]) -> str:
    names = dict.fromkeys(name for row in rows for name, cell in row.items() if cell != "-")
    lines = [list(names), ["---"] * len(names), *([row.get(n, "-") for n in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the file from pytest's --benchmark-json")
    parser.add_argument("--to", type=Path, default=Path("docs"), help="the folder to write in")
    options = parser.parse_args()
    run = json.loads(options.run.read_text())
    tables: dict[str, list[Record]] = defaultdict(list)
    for benchmark in run["benchmarks"]:
        record = benchmark["extra_info"] | {"seconds": benchmark["stats"]["min"]}
        if "case" in record:
            record["case"] = Case(*record["case"])
        tables[record["table"]].append(record)

    cpu, mlx = run["machine_info"]["cpu"], run["machine_info"]["mlx"]
    hardware = f"{mlx['device']} ({cpu['brand_raw']}, {cpu['count']} cores), MLX {mlx['version']}"
    caption = f"{hardware}, {mlx['blas']}\n{mlx['command']}"
    options.to.mkdir(parents=True, exist_ok=True)
    plots.memory_against_tokens(tables["stack"], caption, options.to / "memory.png")
    plots.time_against_memory(tables["train"], caption, options.to / "time.png")
    parts = [
        "# Benchmark results",
        f"Hardware: {hardware}. BLAS: {', '.join([mlx['blas'], *mlx['settings']])}.",
        f"Command: `{mlx['command']} --benchmark-json run.json`. "
        "`python -m benchmarks.report run.json` then writes this page.",
        "Times are in milliseconds and memory in MiB. [Benchmarks](benchmarks.md) has the method.",
    ]
    if mlx["device"] == "CPU":
        parts.append(
            "**The large speed-ups come from avoiding MLX's slow half-precision and quantized CPU "
            "matmuls. On Metal the expected gain is memory.**"
        )
    parts += ["![Peak memory against tokens](memory.png)", "![Time against memory](time.png)"]
    for title, table, rows_of in SECTIONS:
        if rows := list(rows_of(tables[table])):
            parts += [f"## {title}", markdown(rows)]
    (options.to / "results.md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
