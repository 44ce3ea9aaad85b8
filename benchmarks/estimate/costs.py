"""What is counted, and the time that it would take."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

Label = tuple[str, tuple, tuple]  # an op's kind, then the item size and shape of each input, output

SECONDS_PER_LAUNCH = 2.75e-6


class Chip(NamedTuple):
    """Rates per second. docs/benchmarks.md has their sources."""

    flops: float
    quantized_flops: float
    bytes: float


CHIPS = {"M4 Max": Chip(13e12, 11.8e12, 420e9), "M5 Max": Chip(55e12, 55e12, 478e9)}
QUANTIZED_MATMULS = {"GatherQMM", "QuantizedMatmul"}


@dataclass(frozen=True)
class Work:
    launches: int = 0
    moved: int = 0  # bytes read and written
    flops: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.launches + other.launches, self.moved + other.moved, self.flops + other.flops
        )


@dataclass
class Cost:
    peak: int = 0  # bytes, above those in use at the start
    by_op: dict[Label, Work] = field(default_factory=lambda: defaultdict(Work))
    at_peak: Counter[Label] = field(default_factory=Counter)  # bytes, by the op that made them
    kept: list[tuple[int, int, int]] = field(default_factory=list)  # arguments of graph.keep

    @property
    def total(self) -> Work:
        return sum(self.by_op.values(), Work())

    def seconds(self, chip: Chip) -> float:
        """Each op is bound by its arithmetic or by its bytes, whichever takes longer."""
        seconds = SECONDS_PER_LAUNCH * self.total.launches
        for (kind, *_), work in self.by_op.items():
            rate = chip.quantized_flops if kind in QUANTIZED_MATMULS else chip.flops
            seconds += max(work.flops / rate, work.moved / chip.bytes)
        return seconds
