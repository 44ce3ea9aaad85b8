"""A run's folder: its adapters, the state that --resume needs, and earlier runs' files."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple, NoReturn, cast

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import save_config

from .options import DECISIVE
from .stock import one_line_errors, refuse

CONFIG, ADAPTERS, STATE = "adapter_config.json", "adapters.safetensors", "run_state.safetensors"
VERSION = 1  # of STATE, which docs/design.md describes


class Snapshot(NamedTuple):
    """A run, between two updates."""

    arrays: dict[str, Any]  # the "weights", and the state of the "optimizer"
    progress: dict[str, Any]  # JSON


class Folder:
    """The folder at ``options.adapter_path``. Every rank may read it, and rank 0 writes.

    Attributes:
        unsaved: What ``save`` will write.
        saved_iteration: That of the last save, or 0.
        set_aside: Where an earlier run's files went, once this run has saved.
    """

    def __init__(self, options: Any, data_checksum: int):
        self.path, self._options = Path(options.adapter_path), options
        self.unsaved: Snapshot | None = None
        self.saved_iteration = 0
        self.set_aside: Path | None = None
        world = mx.distributed.init()
        self._writes = world.rank() == 0
        settings = {name: getattr(options, name) for name in DECISIVE}
        settings |= {"ranks": world.size(), "data_checksum": data_checksum}
        self._settings = json.loads(json.dumps(settings))  # as they will read back

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Inside, the folder is known to take files, and no other run may use it."""
        json.dumps(vars(self._options))  # a config that cannot be saved fails now
        if self._options.resume and not (state := self.path / STATE).exists():
            refuse(f"there is no {state} to resume. --resume-adapter-file takes weights alone")
        with ExitStack() as undo:
            if self._writes:
                with one_line_errors(f"write to {self.path}"):
                    self.path.mkdir(parents=True, exist_ok=True)
                    TemporaryFile(dir=self.path).close()
                    undo.callback(os.close, lock := os.open(self.path, os.O_RDONLY))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    refuse(f"another run is using {self.path}. Choose another --adapter-path")
                except OSError:
                    pass  # network drives may have no locks
            yield

    def read_state(self) -> tuple[dict[str, mx.array], dict[str, Any]]:
        """The flattened arrays and the progress last saved, if this run continues that one."""
        path = self.path / STATE
        with one_line_errors(f"read {path}"):
            arrays, metadata = cast(Any, mx.load(path, return_metadata=True))
            mx.eval(arrays)
            run = json.loads(metadata["run"])
        if run["version"] != VERSION:
            refuse(f"expected {path} to have version {VERSION}, received {run['version']}")
        changes = [
            f"{name} was {run['settings'].get(name)!r} and is now {value!r}"
            for name, value in self._settings.items()
            if run["settings"].get(name) != value
        ]
        if self._options.iters < run["iters"]:
            changes.append(f"iters was {run['iters']} and may only grow")
        if changes:
            refuse(f"cannot resume the run in {self.path}, as {'; '.join(changes)}")
        return arrays, run["progress"]

    def save(self, *copies: str) -> None:
        """Save the weights, and the run's state unless a window was cut short."""
        if self.unsaved is None:
            return
        (arrays, progress), self.unsaved = self.unsaved, None
        if not all(mx.isfinite(weight).all() for weight in arrays["weights"].values()):
            self.refuse_as_not_finite("the trained weights are")
        files = dict.fromkeys([ADAPTERS, *copies], arrays["weights"])
        if progress["iteration"] % self._options.grad_accumulation_steps == 0:
            files[STATE] = dict(tree_flatten(arrays))
        run = {"version": VERSION, "settings": self._settings, "iters": self._options.iters}
        if self._writes:
            with one_line_errors(f"write to {self.path}"):
                self._write(files, {"run": json.dumps({**run, "progress": progress})})
        self.saved_iteration = progress["iteration"]

    def refuse_as_not_finite(self, subject: str) -> NoReturn:
        refuse(
            f"{subject} not finite, so {self.path} is left as it was last saved. "
            "Try a new run with a lower learning rate, or with bfloat16 in place of float16"
        )

    def _write(self, files: dict[str, Any], metadata: dict[str, str]) -> None:
        """Write each file in full before any of them takes an older one's place."""
        with TemporaryDirectory(prefix=".draft-", dir=self.path) as drafts:
            save_config(vars(self._options), Path(drafts, CONFIG))
            for name, arrays in files.items():
                mx.save_safetensors(Path(drafts, name), arrays, metadata if name == STATE else None)
            for name in (CONFIG, *files):
                with Path(drafts, name).open("rb") as draft:
                    os.fsync(draft)
            if not self.saved_iteration and not self._options.resume:
                self._set_earlier_files_aside()
            for name in (CONFIG, *files):
                Path(drafts, name).replace(self.path / name)

    def _set_earlier_files_aside(self) -> None:
        patterns = (STATE, ADAPTERS, f"[0-9]*_{ADAPTERS}", CONFIG)
        if earlier := [path for pattern in patterns for path in self.path.glob(pattern)]:
            folders = (self.path / f"earlier-{number}" for number in count(1))
            self.set_aside = next(folder for folder in folders if not folder.exists())
            self.set_aside.mkdir()
            for path in earlier:
                path.rename(self.set_aside / path.name)
