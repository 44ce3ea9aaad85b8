"""Estimate training of a full-size model on Metal, ours beside mlx-lm's."""

import argparse
from collections import defaultdict
from dataclasses import replace

from benchmarks.batches import PUBLIC_ROWS
from benchmarks.contenders import CONTENDERS
from benchmarks.models import MODELS

from .costs import CHIPS, Cost, Label, Work
from .steps import Job, estimate, prepare_process


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    add = parser.add_argument
    add("model", choices=MODELS)
    add("--batch", type=int, default=Job.batch, help="rows in a batch (default: %(default)s)")
    add("--tokens", type=int, default=Job.tokens, help="in each row (default: %(default)s)")
    add("--data", choices=PUBLIC_ROWS, help="take the row lengths of a public set, prompts masked")
    add("--data-rows", type=int, default=Job.data_rows, help="how many (default: %(default)s)")
    add("--unmasked", dest="masked", action="store_false", help="count that set's prompts too")
    add("--shared", type=int, default=0, help="how many tokens start every row")
    add("--sort", action="store_true", help="sort the rows by length")
    add("--epochs", type=int, default=1)
    add("--accumulate", type=int, default=1, help="batches to an update")
    add("--blocks", type=int, default=Job.blocks, help="to adapt (default: %(default)s)")
    add("--memory-limit", type=float, metavar="GIB", help="for our step")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default=Job.dtype)
    add("--bits", type=int, help="quantize the weights")
    add("--dropout", type=float, default=Job.dropout, help="of the adapters")
    add("--checkpoint", action="store_true", help="checkpoint the blocks, on every side")
    add("--full-tuning", action="store_true", help="train every weight, with no adapters")
    add("--who", nargs="+", choices=CONTENDERS, default=["mlx-lm", "ours"])
    add("--breakdown", type=int, nargs="?", const=25, metavar="N", help="list the N costliest ops")
    return parser.parse_args()


def described(work: Work) -> str:
    moved, flops = work.moved / 2**30, work.flops / 1e12
    return f"{moved:9.2f} GiB moved {flops:8.2f} TFLOP {work.launches:7,} launches"


def named(label: Label) -> str:
    """Such as "Matmul 2048x64:2 64x8:2 -> 2048x8:2", where ":2" is the size of an item."""
    kind, *sides = label
    inputs, outputs = (
        " ".join(f"{'x'.join(map(str, shape))}:{size}" for size, shape in arrays if shape)
        for arrays in sides
    )
    return f"{kind} {inputs} -> {outputs}"


def print_breakdown(cost: Cost, count: int) -> None:
    by_kind: dict[str, Work] = defaultdict(Work)
    for (kind, *_), work in cost.by_op.items():
        by_kind[kind] += work
    print("  by kind, most launches first:")
    for kind, work in sorted(by_kind.items(), key=lambda item: -item[1].launches)[:count]:
        print(f"  {described(work)}  {kind}")
    print("  by kind and shape (':2' is 2 bytes an item), most bytes first:")
    for label, work in sorted(cost.by_op.items(), key=lambda item: -item[1].moved)[:count]:
        print(f"  {described(work)}  {named(label)}")
    print("  at the peak, above what its eval began with, by the op that allocated it:")
    for label, size in cost.at_peak.most_common(count):
        print(f"  {size / 2**20:9,.0f} MiB  {named(label)}")


def main() -> None:
    options = vars(parse_arguments())
    sides, breakdown = options.pop("who"), options.pop("breakdown")
    job, costs = Job(**options), []
    prepare_process()
    print("Estimated for Metal, not measured. The peak includes the weights and Adam's state.")
    for who in sides:
        cost = estimate(job if who == "ours" else replace(job, memory_limit=None), who)
        costs.append(cost)
        times = (f"{cost.seconds(chip):7.2f} s on an {name}" for name, chip in CHIPS.items())
        print(f"{who:8} peak {cost.peak / 2**30:6.2f} GiB {described(cost.total)}", *times)
        if breakdown:
            print_breakdown(cost, breakdown)
    if len(costs) > 1:
        first, last = costs[0], costs[-1]
        print(
            f"{sides[0]} / {sides[-1]}: peak {first.peak / last.peak:.2f}, "
            f"bytes {first.total.moved / last.total.moved:.3f}, "
            f"FLOPs {first.total.flops / last.total.flops:.3f}. "
            f"{sides[-1]} / {sides[0]}: launches {last.total.launches / first.total.launches:.2f}"
        )


main()
