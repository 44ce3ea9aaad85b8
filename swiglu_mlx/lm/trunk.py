"""Find a language model's trunk, the submodule that runs the blocks, and record what it returns."""

import weakref
from collections.abc import Callable
from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.calls import take_over


def run_recording(model: nn.Module, ids: mx.array) -> tuple[Any, list[Any]]:
    """``model(ids)``, and what each call to its trunk returned."""
    trunk = find_trunk(model)
    if trunk is None:
        return model(ids), []
    recorder = _Recorder(model, trunk)
    try:
        return recorder.twins.get(id(model), model)(ids), recorder.results
    finally:
        recorder.sync()


class _Recorder:
    """Twins of the trunk and the modules above it. The trunk's twin calls the real trunk.

    A twin and its original see what is assigned to either, so the model updates its own state just
    as if it had been called itself. Taking over the real trunk would be simpler, but another thread
    could be calling it.
    """

    def __init__(self, model: nn.Module, trunk: nn.Module) -> None:
        self.trunk = trunk
        self.results: list[Any] = []
        self.originals = [module for module in model.modules() if _holds(module, trunk)]
        self.twins: dict[int, Any] = {id(m): dict.__new__(type(m)) for m in self.originals}
        self.last_items: dict[int, dict[str, Any]] = {key: {} for key in self.twins}
        for module in self.originals:
            object.__setattr__(self.twins[id(module)], "__dict__", vars(module))
        take_over(self.twins[id(trunk)], _run_real_trunk)
        self.sync()

    def sync(self) -> None:
        """Plain attributes are shared. A module's items, its arrays and containers, are not."""
        for module in self.originals:
            twin, last = self.twins[id(module)], self.last_items[id(module)]
            for name in last.keys() - twin.keys():
                module.pop(name, None)
            for name, value in twin.items():
                if name not in last or value is not last[name]:
                    module[name] = value
            items = {name: self.twins.get(id(value), value) for name, value in module.items()}
            if module is self.trunk:
                items["_recorder"] = weakref.proxy(self)  # a cycle would keep the results alive
            self.last_items[id(module)] = items
            dict.clear(twin)
            dict.update(twin, items)


def _run_real_trunk(_: Callable[..., Any], twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
    recorder = twin["_recorder"]
    recorder.sync()
    result = recorder.trunk(*args, **kwargs)
    recorder.sync()
    # A copy, as the head may write to it in place.
    recorder.results.append(copy(result) if isinstance(result, mx.array) else result)
    return result


def find_trunk(model: nn.Module) -> Any:
    """The submodule that owns the list of blocks, if there is one."""
    blocks = getattr(model, "layers", ())
    owners = (module for module in model.modules() if block_lists(module, blocks))
    return next((owner for owner in owners if owner is not model and callable(owner)), None)


def block_lists(module: nn.Module, blocks: Any) -> list[str]:
    """The names of ``module``'s lists that hold any of ``blocks``."""
    lists = {name: value for name, value in module.items() if isinstance(value, list)}
    return [name for name, items in lists.items() if set(map(id, items)) & set(map(id, blocks))]


def _holds(module: nn.Module, trunk: nn.Module) -> bool:
    """Whether ``module`` is ``trunk``, or reaches it through attributes."""
    children = (child for child in module.values() if isinstance(child, nn.Module))
    return module is trunk or any(_holds(child, trunk) for child in children)
