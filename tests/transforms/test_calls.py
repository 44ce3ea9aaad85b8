from copy import deepcopy

import mlx.core as mx
import mlx.nn as nn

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
