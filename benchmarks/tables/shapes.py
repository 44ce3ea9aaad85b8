"""What uneven rows cost the host: the real steps run on the GPU's route, with nothing computed."""

import resource
import sys
import time
from collections.abc import Callable
from functools import wraps
from itertools import product
from typing import Any
from unittest import mock

import mlx.core as mx

from benchmarks.batches import PUBLIC_ROWS, batches, chat_rows
from benchmarks.contenders import CONTENDERS
from benchmarks.estimate.graph import pretend_eval
from benchmarks.estimate.stand_ins import pretend_metal
from benchmarks.estimate.steps import Job, run_window

from . import in_workers, markdown, number

BATCH = 4
ROWS = {"300 batches of chat": chat_rows(1200), "64 of AlpacaEval": PUBLIC_ROWS["alpaca_eval"]}
_compile = mx.compile


def shapes() -> str:
    options = {"max_workers": 1, "max_tasks_per_child": 1}  # each alone, in a new process
    return markdown([*in_workers(measure, product(ROWS, ["mlx-lm", "ours"]), **options).values()])


def measure(work: str, who: str) -> dict[str, str]:
    inputs, traced_at = batches(ROWS[work], BATCH), []

    def counting_compile(fn: Callable[..., Any], **options: Any) -> Any:
        @wraps(fn)
        def counted(*args: Any, **kwargs: Any) -> Any:
            traced_at.append(done)
            return fn(*args, **kwargs)

        is_a_step = "inputs" in options  # rather than an activation, which reads no model
        return _compile(counted if is_a_step else fn, **options)

    patches = {"compile": counting_compile, "eval": pretend_eval, "async_eval": pretend_eval}
    with pretend_metal(), mock.patch.multiple(mx, **patches):
        model, done = Job("SmolLM2-135M").lazy_model(), 0
        mx.eval(model.parameters())
        memory, start = _peak_process_mib(), time.process_time()
        with CONTENDERS[who](model, False) as step:
            for batch in inputs:
                run_window(step, [batch])
                done += 1
    return {
        "rows": work,
        "step": who,
        "traces": str(len(traced_at)),
        "in the last third": str(sum(3 * at >= 2 * len(inputs) for at in traced_at)),
        "memory of the graphs (MiB)": number(_peak_process_mib() - memory),
        "host CPU (s)": number(time.process_time() - start),
    }


def _peak_process_mib() -> float:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
