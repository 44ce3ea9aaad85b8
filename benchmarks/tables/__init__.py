"""The tables of docs/results.md and docs/memory.md. Each is a function that returns its text."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.estimate.steps import prepare_process

ROOT = Path(__file__).parents[2]
GIB = 2**30


def number(value: float) -> str:
    """With three significant digits, or more before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(rows: list[dict[str, str]]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, ["---"] * len(titles), *([row.get(t, "") for t in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def in_workers(fn: Callable[..., Any], calls: Iterable[tuple], **options: Any) -> dict[tuple, Any]:
    """``fn(*call)`` for each call, in other processes, which alone take the device for Metal."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=prepare_process, **options) as pool:
        futures = {call: pool.submit(fn, *call) for call in dict.fromkeys(calls)}
    return {call: future.result() for call, future in futures.items()}
