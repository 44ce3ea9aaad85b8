"""A module that keeps state or collects activations is left alone, and harmless code is not."""

from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import patch
from swiglu_mlx.proof.per_token import NotPerToken, prove_per_token
from tests.support.compare import assert_close
from tests.support.mlps import (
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
LOG = defaultdict(list)


def new_state():
    return {"log": [0], "seen": {0}, "table": {0: 0}, "lists": {"gate": []}, "last": deque([0], 1)}


def contents(state):
    return {name: getattr(state, name) for name in new_state()}


EFFECTS = {
    "list": lambda state: state.log.append(1),
    "set": lambda state: state.seen.add(len(state.seen)),
    "dict": lambda state: state.table.update({0: state.table[0] + 1}),
    "list in a dict": lambda state: state.lists["gate"].append(1),
    "deque": lambda state: state.last.append(state.last[0] + 1),
    "attribute": lambda state: setattr(state, "log", [*state.log, 1]),
}


@pytest.mark.parametrize("where", ["own", "captured"])
@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_an_update_happens_once_for_each_call_and_no_proof_leaves_one(effect, where):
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
    assert contents(mlp if where == "own" else captured) == contents(once) != new_state()


def test_a_module_that_updates_its_own_array_in_place_is_left_alone():
    def call(self, x):
        self.total += x.sum()
        return plain(self, x)

    assert "in place" in reason_for_skipping(mlp := with_call(call, total=mx.array(0.0)))
    assert mlp.total.item() == 0


def test_a_global_that_a_method_fills_is_left_as_it_was():
    class Logging(MLP):
        def __call__(self, x):
            self.note(x)
            return plain(self, x)

        def note(self, x):
            LOG["inputs"].append(x)

    assert "a list or dict outside it" in reason_for_skipping(Logging())
    assert not LOG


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


@pytest.mark.parametrize("call", [fills_a_dict, fills_a_list, multiplies_in_place])
def test_code_may_change_what_it_has_made_itself(call, backwards):
    mlp = with_call(call)
    patch(mlp, strict=True)
    assert_close(results(mlp, tokens()), as_stock(mlp, tokens()))
    assert backwards == ["silu"]


@pytest.mark.parametrize(
    "hook_for",
    [
        lambda seen: seen.append,
        lambda seen: lambda up: seen.append(up),
        lambda seen: partial(list.append, seen),
    ],
    ids=["method", "closure", "partial"],
)
def test_a_hook_that_is_set_later_runs_once_on_real_values(hook_for):
    def body(self, gate, up):
        if self.hook:
            self.hook(up)
        return nn.silu(gate) * up

    mlp, seen = MLP(body, hook=None), []
    patch(mlp)
    mlp.hook = hook_for(seen)
    with falls_back("outside it"):
        mlp(tokens())
    assert len(seen) == 1
    assert mx.array_equal(seen[0], mlp.a(tokens()))


def test_a_module_that_looks_up_a_hook_by_its_id_is_left_alone():
    hooks = {}
    mlp = with_call(lambda self, x: hooks.get(id(self), mx.array)(plain(self, x)))
    assert "an id" in reason_for_skipping(mlp)
