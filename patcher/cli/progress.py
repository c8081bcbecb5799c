"""Names the current step, and keeps showing how far it is and how long it has taken."""

import threading
import time

from rich.console import Console
from rich.status import Status
from rich.text import Text

from patcher.report.progress import current_count

SECONDS_BETWEEN_LINES = 20.0  # in a log; a terminal has one line, which changes every second


class Progress:
    def __init__(self, console: Console) -> None:
        self._console, self._name, self._start = console, "", 0.0
        self._status: Status | None = None
        self._ticker: threading.Thread | None = None
        self._is_over = threading.Event()

    def step(self, name: str) -> None:
        self._name, self._start = name, time.monotonic()
        if self._console.is_terminal and not self._status:
            self._status = self._console.status("")
            self._status.start()
        self._show(name)
        if not self._ticker:
            self._is_over.clear()
            self._ticker = threading.Thread(target=self._tick, daemon=True)
            self._ticker.start()

    def stop(self) -> None:
        self._is_over.set()
        if self._ticker:
            self._ticker.join()
        if self._status:
            self._status.stop()
        self._status = self._ticker = None

    def _tick(self) -> None:
        interval = 1 if self._status else SECONDS_BETWEEN_LINES
        while not self._is_over.wait(interval):
            if (seconds := time.monotonic() - self._start) >= interval:
                self._show(
                    ", ".join(filter(None, (self._name, current_count(), f"{seconds:.0f} s")))
                )

    def _show(self, text: str) -> None:
        if self._status:
            self._status.update(Text(text))
        else:
            self._console.print(f"{text}...", highlight=False, markup=False)
