"""A proof never loses or repeats a side effect, and does not take harmless code for one."""

import cProfile
import gc
import itertools
import operator
import signal
import sys
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from swiglu_mlx import patch
from swiglu_mlx.proof import effects
from swiglu_mlx.proof.per_token import NotPerToken, prove_per_token
from tests.support.compare import assert_close
from tests.support.mlps import (
    DIMS,
    MLP,
    as_stock,
    falls_back,
    reason_for_skipping,
    results,
    tokens,
    with_call,
)
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
plain = MLP.__call__
LOG = []


def new_state():
    return {
        "total": mx.zeros(()),
        "log": [],
        "seen": set(),
        "table": {},
        "counts": np.zeros(3),
        "steps": itertools.count(),
        "lazy": (n for n in range(9)),
        "rng": np.random.default_rng(0),
    }


def contents(state):
    """Equal for two states if they were changed alike."""
    upcoming = [next(state.steps), next(state.lazy), state.rng.random()]
    return [state.total.item(), state.log, state.seen, state.table, list(state.counts), upcoming]


def adds_to_an_array(state):
    total = state.total
    total += 1


def writes_into_an_array(state):
    total = state.total
    total[...] = total + 1


def adds_to_what_a_call_returned(state):
    total = (lambda: state.total)()
    total += 1


def adds_in_a_loop(state):
    for total in [mx.zeros(()), state.total]:
        total += 1


def rebinds_and_adds_in_one_line(state):
    log = []
    log = state.log; log += [1]  # noqa: E702  # fmt: skip


def extends_a_list(state):
    log = state.log
    log += [1]


def extends_a_list_in_a_local_dict(state):
    lists = {"log": state.log}
    lists["log"] += [1]


def extends_a_captured_list(state):
    log = state.log

    def inner():
        alias = log
        alias += [1]

    inner()


def joins_a_set(state):
    seen = state.seen
    seen |= {len(seen)}


def sets_an_item(state):
    table = state.table
    table[len(table)] = 1


def adds_to_a_numpy_view(state):
    view = state.counts[:2]
    view += 1


def advances_an_iterator(state):
    for _ in state.steps:
        break


EFFECTS = [
    adds_to_an_array,
    writes_into_an_array,
    adds_to_what_a_call_returned,
    adds_in_a_loop,
    rebinds_and_adds_in_one_line,
    extends_a_list,
    extends_a_list_in_a_local_dict,
    extends_a_captured_list,
    joins_a_set,
    sets_an_item,
    adds_to_a_numpy_view,
    advances_an_iterator,
    lambda state: state.total.__iadd__(1),
    lambda state: operator.iadd(state.log, [1]),
    lambda state: np.add(state.counts, 1, out=state.counts),
    lambda state: state.counts.fill(state.counts[0] + 1),
    lambda state: next(state.steps),
    lambda state: list(itertools.islice(state.lazy, 1)),
    lambda state: state.rng.random(),
]


@pytest.mark.parametrize("where", ["own", "captured"])
@pytest.mark.parametrize("effect", EFFECTS)
def test_an_update_happens_once_for_each_call_and_never_in_a_proof(effect, where):
    def call(self, x):
        if self.on:
            effect(self if where == "own" else captured)
        return plain(self, x)

    mlp, captured = with_call(call, on=False, **new_state()), SimpleNamespace(**new_state())
    patch(mlp)
    mlp.on = True
    with falls_back("not safe to run twice"):
        mlp(tokens())
    with pytest.warns(UserWarning, match="not safe to run twice"):
        assert patch(mlp).skipped
    with pytest.raises(NotPerToken, match="not be safe to repeat"):
        prove_per_token(lambda _, __, rows: (mlp, (rows,)), [], tokens(), 3)
    effect(once := SimpleNamespace(**new_state()))
    expected = contents(once)
    assert contents(mlp if where == "own" else captured) == expected
    assert expected != contents(SimpleNamespace(**new_state()))


def test_a_global_list_is_not_extended():
    def call(self, x):
        log = LOG
        log += [x.shape]
        return plain(self, x)

    assert "updates log in place" in reason_for_skipping(with_call(call))
    assert not LOG


def test_a_partial_of_a_builtin_is_not_called(capsys):
    mlp = with_call(lambda self, x: self.say(x.shape) or plain(self, x), say=partial(print, "x:"))
    assert "uses a partial" in reason_for_skipping(mlp)
    assert not capsys.readouterr().out


def test_an_effect_that_only_a_tile_would_reach_is_stopped():
    log = []
    mlp = with_call(lambda self, x: (x.shape[1] == 3 and log.append(1)) or -x)
    with pytest.raises(NotPerToken, match="append"):
        prove_per_token(lambda _, __, rows: (mlp, (rows,)), [], tokens(), 3)
    assert not log


def fills_a_dict(self, x):
    outputs = {}
    for name in ("a", "b"):
        outputs[name] = self[name](x)
    return self.c(nn.silu(outputs["b"]) * outputs["a"])


def fills_a_list(self, x):
    outputs = []
    outputs.append(self.a(x))
    outputs += [self.b(x)]
    return self.c(nn.silu(outputs.pop()) * outputs.pop())


def multiplies_in_place(self, x):
    hidden, count = nn.silu(self.b(x)), 0
    hidden *= self.a(x)
    count += 1
    return self.c(hidden)


def names_types_in_errors(self, x):
    _ = x.shape[-1] == DIMS or sys.exit(f"{type(self).__name__} got {x.shape}")
    if not isinstance(x, mx.array):
        raise TypeError("Expected an array, received " + str(type(x)))
    return plain(self, x)


@pytest.mark.parametrize(
    "call", [fills_a_dict, fills_a_list, multiplies_in_place, names_types_in_errors]
)
def test_code_may_change_what_it_has_made_itself(call, backwards):
    mlp = with_call(call)
    patch(mlp, strict=True)
    assert_close(results(mlp, tokens()), as_stock(mlp, tokens()))
    assert backwards == ["silu"]


def test_side_effects_are_stopped_before_they_happen(capsys):
    log, count = [], 0

    def counts(self, x):
        nonlocal count
        count += 1
        return plain(self, x)

    def remembers(self, x):
        self.last = x
        return plain(self, x)

    def logs(self, x):
        try:
            log.append(x)
        except Exception:
            return None
        return plain(self, x)

    for call in (counts, remembers, logs, lambda self, x: print(x.shape) or plain(self, x)):
        assert "not safe to run twice" in reason_for_skipping(mlp := with_call(call))
        assert "last" not in mlp
    assert (log, count, capsys.readouterr().out) == ([], 0, "")


def test_a_hook_that_is_set_later_runs_once_on_real_values():
    def body(self, gate, up):
        if self.hook:
            self.hook(up)
        return nn.silu(gate) * up

    mlp, seen = MLP(body, hook=None), []
    patch(mlp)
    mlp.hook = seen.append
    with falls_back("append"):
        mlp(tokens())
    assert len(seen) == 1
    assert mx.array_equal(seen[0], mlp.a(tokens()))


def test_the_profiler_and_the_collector_are_left_running():
    mlp = MLP()
    patch(mlp)
    with cProfile.Profile():
        before = sys.getprofile()
        mlp(tokens())
        assert sys.getprofile() is before
    assert sys.getprofile() is None
    assert gc.isenabled()


def test_a_signal_handler_is_not_taken_for_the_modules_code(monkeypatch):
    harmless = effects._HARMLESS_BUILTINS | {"raise_signal"}
    monkeypatch.setattr(effects, "_HARMLESS_BUILTINS", harmless)
    monkeypatch.setattr(signal.raise_signal, "__module__", "builtins")
    received = []
    mlp = with_call(lambda self, x: signal.raise_signal(signal.SIGUSR1) or plain(self, x))
    previous = signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    try:
        assert patch(mlp).patched
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert received == [signal.SIGUSR1]


def test_a_debuggers_tracer_is_put_back():
    mlp, before = MLP(), sys.gettrace()
    sys.settrace(tracer := lambda *_: None)
    try:
        patch(mlp)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
