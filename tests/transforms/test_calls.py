from copy import deepcopy
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx.transforms.calls import intercepting, original_copy
from swiglu_mlx.transforms.trees import outline, snapshot

X = mx.array(1)


def test_interception_nests_and_leaves_nothing_behind():
    module = nn.Identity()
    with intercepting([module, module], lambda call, *args: call(*args) + 1):
        with intercepting([module], lambda call, *args: 10 * call(*args)):
            assert module(X) == 20
        assert (module(X), nn.Identity()(X)) == (2, 1)
    assert (module(X), type(module)) == (1, nn.Identity)


def test_copies_and_the_outline_do_not_show_an_interception():
    model = nn.Sequential(nn.Identity())
    before = outline(model)
    with intercepting(model.layers, lambda *_: -X):
        assert outline(model) == outline(snapshot(model)) == before
        assert [clone(model)(X) for clone in (snapshot, original_copy, deepcopy)] == [1, 1, 1]
        assert model(X) == -1


@pytest.mark.parametrize(
    "change",
    [
        lambda args: args.rope_parameters.update(factor=2.0),
        lambda args: args.rope_parameters["sections"].append(3),
        lambda args: setattr(args.text, "eps", 1e-6),
        lambda args: setattr(args, "table", mx.zeros(2)),
    ],
    ids=["dict", "list in a dict", "nested config", "array"],
)
def test_the_outline_shows_a_change_inside_a_config(change):
    model = nn.Linear(2, 2)
    model.args = SimpleNamespace(rope_parameters={"factor": 1.0, "sections": [1, 2]}, owner=model)
    vars(model.args).update(text=SimpleNamespace(eps=1e-5, parent=model.args), table=mx.ones(2))
    before = outline(model)
    model.weight = 2 * model.weight
    assert outline(model) == before
    change(model.args)
    assert outline(model) != before
