"""Let a run choose where it stops, so that Ctrl-C never lands inside an update or a save."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._interruptible = False

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Inside, a request to stop only sets ``received``."""
        with ExitStack() as undo:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    undo.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside, a second request raises ``KeyboardInterrupt``."""
        self._interruptible = True
        try:
            yield
        except RuntimeError as error:
            if self.received:  # the signal also reaches the compiler that MLX runs for a CPU
                raise KeyboardInterrupt from error
            raise
        finally:
            self._interruptible = False

    def _note(self, number: int, _frame: Any) -> None:
        if self.received and self._interruptible:
            raise KeyboardInterrupt
        self.received = number
