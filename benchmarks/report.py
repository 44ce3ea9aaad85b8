"""Run the benchmarks behind some tables of the docs, print those tables, and put them in place."""

import argparse
import contextlib
import ctypes
import re
from pathlib import Path

with contextlib.suppress(OSError):  # before MLX loads its own, slow BLAS
    ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)

from benchmarks.tables import ROOT
from benchmarks.tables.commands import commands
from benchmarks.tables.jobs import jobs, padding
from benchmarks.tables.layer import layer
from benchmarks.tables.memory import fit, memory
from benchmarks.tables.shapes import shapes

TABLES = {fn.__name__: fn for fn in (jobs, padding, commands, shapes, memory, fit, layer)}


def put(name: str, table: str, folder: Path) -> None:
    """Replace what lies between ``<!-- name -->`` and ``<!-- end -->`` in the folder's pages."""
    place = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in folder.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        text, found = place.subn(lambda match: f"{match[1]}{table}\n{match[2]}", text)
        if found:
            page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    for name in parser.parse_args().tables:
        table = TABLES[name]()
        print(table, end="\n\n", flush=True)
        put(name, table, ROOT / "docs")


if __name__ == "__main__":
    main()
