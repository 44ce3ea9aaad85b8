"""Leave every random number as it is, so that trials and measurements change no result."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...proof.effects import reached_from
from ...transforms.randomness import can_replay, replaying


class HostGenerators:
    """The generators of Python and NumPy that a model can reach. A trace freezes their draws."""

    def __init__(self, model: nn.Module) -> None:
        kinds: tuple[type, ...] = (random.Random,)
        draws: list[Any] = [random.random]  # methods of the global generators
        if numpy := sys.modules.get("numpy"):
            kinds += (numpy.random.RandomState, numpy.random.Generator)
            draws.append(numpy.random.rand)
        found = [*(draw.__self__ for draw in draws), *reached_from(model, kinds=kinds)]
        self._generators = [getattr(each, "bit_generator", each) for each in found]

    def state(self) -> bytes:
        return pickle.dumps([generator.__getstate__() for generator in self._generators])

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Inside, MLX draws the same numbers each time. Afterwards every generator is as it was."""
        saved = self.state()
        try:
            with ExitStack() as stack:
                if can_replay():
                    stack.enter_context(replaying(mx.random.key(0)))
                yield
        finally:
            if self.state() != saved:
                for generator, state in zip(self._generators, pickle.loads(saved), strict=True):
                    generator.__setstate__(state)


def random_ids(rows: int, width: int, vocabulary: int) -> mx.array:
    draw = random.Random(0)
    return mx.array([draw.choices(range(vocabulary), k=width) for _ in range(rows)])
