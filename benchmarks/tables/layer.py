"""The figures with which ``pytest benchmarks`` ends."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import summary

from . import ROOT, markdown


def layer() -> str:
    with TemporaryDirectory() as folder:
        saved = Path(folder) / "run.json"
        command = sys.executable, "-m", "pytest", "benchmarks", "--benchmark-json", saved
        subprocess.run(command, cwd=ROOT, check=True)
        run = json.loads(saved.read_text())
    cells = [case["extra_info"] | {"seconds": case["stats"]["min"]} for case in run["benchmarks"]]
    tables = [
        markdown([{title: label} | figures for label, figures in rows.items()])
        for title, rows in summary.sections(cells).items()
    ]
    cpu, mlx = run["machine_info"]["cpu"], run["machine_info"]["mlx"]
    machine = (
        f"{cpu['brand_raw']}, {cpu['count']} cores. MLX {mlx['version']} on the {mlx['device']}"
    )
    return "\n\n".join([f"{machine}. BLAS: {', '.join([mlx['blas'], *mlx['settings']])}.", *tables])
