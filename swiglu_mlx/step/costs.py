"""Read from a model's weights what each kind of work costs, next to one position in its blocks."""

import math
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..lm.trunk import blocks_of
from ..transforms.trees import arrays_in, trainable_arrays
from .planning.planner import Costs

ACTIVE_EXPERTS = 1 / 8  # typical: a token uses this part of them
CHECKPOINT_WORK = 0.75  # of a block's forward pass, as its last matmul is not repeated
HELD_WIDTHS = 16  # plain autodiff holds at least this many hidden states' worth in each block


def untrained_blocks(model: nn.Module) -> int:
    """How many blocks come before the first that has anything to train."""
    trains = [bool(trainable_arrays(block)) for block in blocks_of(model)]
    return trains.index(True) if any(trains) else len(trains)


def costs_of(model: nn.Module, checkpoint: bool) -> Costs:
    blocks = blocks_of(model)
    head = max(_embeddings(model), key=_size, default=None)  # which is the size of the head
    if not blocks or head is None:
        return Costs(group=64, trace=400, head=0.1, frozen=0, checkpoint=0)

    sizes = [sum(map(_size, block.modules())) for block in blocks]
    untrained = untrained_blocks(model)
    frozen = sum(sizes[:untrained])
    gradients = sum(array.nbytes for array in trainable_arrays(model))
    trained = gradients / sum(array.nbytes for array in arrays_in(model))
    # Each weight is used once going forward, once going back, and once for its own gradient.
    work = max(1, frozen + (2 + trained) * (sum(sizes) - frozen))
    block = max(1, sum(sizes) / len(sizes))

    vocabulary = len(head["weight"])
    held = (
        0 if checkpoint else HELD_WIDTHS * 2 * (len(blocks) - untrained) * _size(head) / vocabulary
    )
    return Costs(
        # In a small model, launching the kernels takes longer than reading the weights.
        group=min(64, 16 + 2e9 / block + 32 * trained),
        trace=min(400, max(25, 5e9 / block)),
        head=(2 + trained) * _size(head) / work,
        frozen=frozen / work,
        checkpoint=CHECKPOINT_WORK * block / work,
        gradient_sum=int(gradients / (4 * vocabulary + held)) if _trains_a_matrix(model) else 0,
    )


def _trains_a_matrix(model: nn.Module) -> bool:
    """One of the model's own, and not just adapters."""
    trained: Any = tree_flatten(model.trainable_parameters())
    return any(path.endswith("weight") and array.ndim > 1 for path, array in trained)


def vocabulary_of(model: nn.Module) -> int:
    """How many ids the model is sure to accept."""
    return min((len(table["weight"]) for table in _embeddings(model)), default=2)


def _embeddings(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, nn.Embedding | nn.QuantizedEmbedding)]


def _size(module: nn.Module) -> float:
    """How many numbers of its own matrix a token meets."""
    weight: Any = module.get("weight")
    if getattr(weight, "ndim", 0) < 2:
        return 0
    packed = 32 / module.bits if "scales" in module and hasattr(module, "bits") else 1
    return math.prod(weight.shape) * packed * (ACTIVE_EXPERTS if weight.ndim == 3 else 1)
