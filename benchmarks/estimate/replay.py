"""Replay recorded ops as MLX would encode them for Metal, and count what that costs."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from . import attention, rules
from .costs import Cost, Label, Work
from .graph import Array, Op, Tape
from .layouts import Layout, row_major

# A command buffer is committed once it passes either limit. Below a Max chip, both are 40.
MAX_LAUNCHES, MAX_MEBI_ELEMENTS = 50, 50
MAX_IN_FLIGHT = 10  # committed buffers, beyond which MLX waits for the GPU

EARLIER: Label = ("evaluated beforehand", (), ())


@dataclass(eq=False)
class Buffer:
    size: int
    made_by: Label
    holders: int = 0  # arrays and unfinished command buffers


class Stored(NamedTuple):
    """An array in its buffer."""

    buffer: Buffer
    layout: Layout
    itemsize: int

    @property
    def size(self) -> int:
        return self.layout.stored * self.itemsize


def replay(tape: Tape, in_flight: int = MAX_IN_FLIGHT, room: float = math.inf) -> Cost:
    """The cost of ``tape``, if the GPU starts idle, and falls ``in_flight`` buffers behind.

    With more than ``room`` bytes in use, MLX waits for the GPU sooner.
    """
    encoder = _Encoder(tape, in_flight, room)
    for op in tape.ops:
        encoder.encode(op)
    encoder.cost.kept = encoder.kept()
    return encoder.cost


class _Encoder:
    def __init__(self, tape: Tape, in_flight: int, room: float) -> None:
        self.cost, self.in_flight, self.room = Cost(), in_flight, room
        self.readers = Counter(array.id for op in tape.ops for array in op.inputs)  # still to come
        self.readers.update(tape.held)
        self.freed = tape.freed
        self.earlier: dict[int, Buffer] = {}  # of the arrays that were evaluated beforehand
        self.arrays: dict[int, Stored] = {}
        self.live, self.live_by_op = 0, Counter[Label]()
        self.committed: deque[list[Buffer]] = deque()
        # The open command buffer: what it keeps alive, the elements that it touches, its launches.
        self.held: list[Buffer] = []
        self.touched: dict[Buffer, int] = {}
        self.launches = 0

    def encode(self, op: Op) -> None:
        inputs = [self._find(array) for array in op.inputs]
        outputs = self._outputs(op, inputs)
        for array, stored in zip(op.outputs, outputs, strict=True):
            self.arrays[array.id] = stored
            stored.buffer.holders += 1
        # Every op, even one that launches nothing, keeps its inputs and siblings until it has run.
        own = self.arrays[op.own_output].buffer
        for buffer in {stored.buffer for stored in inputs + outputs} - {own}:
            self._hold(buffer)
        elements = sum(self.touched.values())
        is_full = self.launches > MAX_LAUNCHES or elements >> 20 > MAX_MEBI_ELEMENTS
        if is_full or (self.committed and self.live > self.room):
            self._commit()
        self.readers.subtract(array.id for array in op.inputs)
        for id in {array.id for array in op.inputs + op.outputs}:
            if not self.readers[id]:
                self._release(self.arrays.pop(id).buffer)

    def _commit(self) -> None:
        self.committed.append(self.held)
        self.held, self.touched, self.launches = [], {}, 0
        while len(self.committed) > (0 if self.live > self.room else self.in_flight):
            for buffer in self.committed.popleft():
                self._release(buffer)

    def kept(self) -> list[tuple[int, int, int]]:
        """For each new array that is still held: its id, its buffer's owner, and its size."""
        owners = {buffer: id for id, buffer in self.earlier.items()}
        return [
            (id, owners.setdefault(stored.buffer, id), stored.buffer.size)
            for id, stored in self.arrays.items()
            if id not in self.earlier
        ]

    def _outputs(self, op: Op, inputs: list[Stored]) -> list[Stored]:
        if op.kind in rules.PASS_FIRST:
            return inputs[: len(op.outputs)]
        if op.kind in rules.PASS_LAST:
            return inputs[-len(op.outputs) :]
        if op.kind in rules.VIEWS:
            return [self._view(op, inputs[0], array) for array in op.outputs]
        if rules.is_update(op.kind):
            return [self._update(op, inputs)]
        return self._compute(op, inputs)

    def _view(self, op: Op, source: Stored, array: Array) -> Stored:
        if layout := rules.view_layout(op, source.layout, array.shape):
            return Stored(source.buffer, layout, array.itemsize)
        return Stored(self._copy(op, source).buffer, row_major(array.shape), array.itemsize)

    def _update(self, op: Op, inputs: list[Stored]) -> Stored:
        target, *others = inputs
        if not (target.layout.is_row_major() and self._is_spare(op.inputs[0], target)):
            target = self._copy(op, target)
        written = math.prod(max((a.shape for a in op.inputs[1:]), key=math.prod)) * target.itemsize
        moved = sum(stored.size for stored in others) + written
        self._launch(_label(op), Work(1, moved), [target, *others])
        return target

    def _compute(self, op: Op, inputs: list[Stored]) -> list[Stored]:
        label, inputs, copies = _label(op), list(inputs), []
        for position, stored in enumerate(inputs):
            if rules.must_copy(op.kind, position, stored.layout):
                inputs[position] = self._copy(op, stored)
                copies.append(inputs[position].buffer)
        candidates = zip(op.inputs[: rules.overwritable(op)], inputs, strict=False)
        spare = [s for a, s in candidates if s.buffer in copies or self._is_spare(a, s)]
        outputs = []
        for array in op.outputs:
            layout = _result_layout(op.kind, array, inputs)
            size = layout.stored * array.itemsize
            fitting = [s for s in spare if s.layout.lies_like(layout) and s.buffer.size == size]
            if fitting:
                spare.remove(fitting[0])
            buffer = fitting[0].buffer if fitting else self._allocate(size, label)
            outputs.append(Stored(buffer, layout, array.itemsize))
        for buffer in set(copies) - {stored.buffer for stored in outputs}:
            self._hold(buffer)

        written = sum(stored.size for stored in outputs)
        read = sum(stored.size for stored in set(inputs))
        if op.kind in rules.GATHERS:  # which read only the elements that they pick
            read += written - inputs[0].size
        if op.kind == "AttentionVJP":
            self._attention_backward(op, label, inputs + outputs)
        elif written:
            work = Work(rules.launches(op), read + written, rules.flops(op))
            self._launch(label, work, inputs + outputs)
        if sums := rules.partial_sums(op):
            self._scratch(label, 4 * sums, sums)
            self._launch(("adding partial sums", *label[1:]), Work(1, moved=2 * 4 * sums), [])
        return outputs

    def _scratch(self, label: Label, size: int, elements: int) -> None:
        scratch = self._allocate(size, (f"scratch for {label[0]}", *label[1:]))
        self._hold(scratch)
        self.touched[scratch] = elements

    def _attention_backward(self, op: Op, label: Label, arrays: list[Stored]) -> None:
        backward = attention.backward(op)
        self._scratch(label, backward.scratch_bytes, backward.scratch_elements)
        self._launch(label, backward.matmuls, arrays)
        self._launch(("attention's other kernels", *label[1:]), backward.others, [])

    def _copy(self, op: Op, source: Stored) -> Stored:
        layout = row_major(source.layout.shape)
        described = ((source.itemsize, layout.shape),)
        label = f"copy for {op.kind}", described, described
        buffer = self._allocate(layout.stored * source.itemsize, label)
        copy = Stored(buffer, layout, source.itemsize)
        self._launch(label, Work(1, source.size + copy.size), [source, copy])
        return copy

    def _launch(self, label: Label, work: Work, arrays: list[Stored]) -> None:
        self.cost.by_op[label] += work
        self.launches += work.launches
        for stored in arrays:
            self.touched.setdefault(stored.buffer, stored.layout.span)

    def _find(self, array: Array) -> Stored:
        if array.id not in self.arrays:
            size = self.freed.get(array.id, 0)
            buffer = self.earlier[array.id] = Buffer(size, EARLIER, holders=1)
            self.arrays[array.id] = Stored(buffer, row_major(array.shape), array.itemsize)
        return self.arrays[array.id]

    def _is_spare(self, array: Array, stored: Stored) -> bool:
        """Whether this op is the last to need the buffer, and nothing else holds it."""
        return self.readers[array.id] == stored.buffer.holders == 1

    def _allocate(self, size: int, label: Label) -> Buffer:
        self.live += size
        self.live_by_op[label] += size
        if self.live > self.cost.peak:
            self.cost.peak, self.cost.at_peak = self.live, self.live_by_op.copy()
        return Buffer(size, label)

    def _hold(self, buffer: Buffer) -> None:
        buffer.holders += 1
        self.held.append(buffer)

    def _release(self, buffer: Buffer) -> None:
        buffer.holders -= 1
        if not buffer.holders:
            self.live -= buffer.size
            self.live_by_op[buffer.made_by] -= buffer.size


def _result_layout(kind: str, array: Array, inputs: list[Stored]) -> Layout:
    """An elementwise op on one array, and any scalars, keeps its layout: even a broadcast."""
    if rules.is_elementwise(kind):
        varying = [stored for stored in inputs if stored.layout.stored > 1]
        if not varying:
            return row_major(()).broadcast(array.shape)
        source = varying[0]
        fills_buffer = source.size >= source.buffer.size
        if len(varying) == 1 and fills_buffer and source.layout.shape == array.shape:
            return source.layout
    return row_major(array.shape)


def _label(op: Op) -> Label:
    inputs, outputs = (tuple(a[1:] for a in arrays) for arrays in (op.inputs, op.outputs))
    return op.kind, inputs, outputs
