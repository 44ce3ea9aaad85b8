"""Run either side's ``lora`` command, and save the same facts about both.

python -m benchmarks.run_lora {ours,mlx-lm} FACTS.json FLAGS...
"""

import json
import sys
from pathlib import Path
from unittest import mock

import mlx.core as mx
from mlx_lm import lora
from mlx_lm.tuner.callbacks import TrainingCallback

from swiglu_mlx import cli


class LossRecorder(TrainingCallback):
    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_train_loss_report(self, train_info: dict) -> None:
        self.losses.append(train_info["train_loss"])


def main() -> None:
    who, facts, *flags = sys.argv[1:]
    recorder = LossRecorder()
    with (
        mock.patch.object(lora, "get_reporting_callbacks", return_value=recorder),
        mock.patch.object(sys, "argv", ["lora", *flags]),
    ):
        if who == "ours":
            cli.main(["lora", *flags])
        else:
            lora.main()
    Path(facts).write_text(json.dumps({"losses": recorder.losses, "peak": mx.get_peak_memory()}))


if __name__ == "__main__":
    main()
