import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_ranks.py"


def test_two_ranks_give_the_unsharded_gradients():
    launch = Path(sys.executable).with_name("mlx.launch")
    command = [
        launch,
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "-n",
        "2",
        sys.executable,
        EXAMPLE,
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120
    )
    # The launcher exits with 0 even when a rank fails.
    errors = [float(line.split()[-1]) for line in result.stdout.splitlines() if "error" in line]
    assert len(errors) == 2 * 6, result.stdout + result.stderr
    assert max(errors) < 1e-4
