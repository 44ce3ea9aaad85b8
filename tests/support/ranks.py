"""Run Python as two ranks on loopback. mlx.launch would hide their failures."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


def run_on_two_ranks(*arguments):
    """What each rank printed. It writes a file to the working directory."""
    Path("hosts.json").write_text(json.dumps([[free_address()], [free_address()]]))
    environment = {**os.environ, "MLX_HOSTFILE": "hosts.json", "MLX_DISABLE_COMPILE": "1"}

    def run(rank):
        own = {**environment, "MLX_RANK": str(rank)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=own, text=True, timeout=120)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
