"""Status and progress lines for the user."""

import time
from contextlib import suppress
from typing import Self

from tqdm import tqdm

from rerank_ray.console.log_capture import get_console
from rerank_ray.errors import redact_secrets

CLEAR_LINE = "\r\x1b[K"
LOG_INTERVAL_SECONDS = 15


def print_status(text: str) -> None:
    """Print `text` with secrets redacted. While output is captured, it goes to both the log and the console."""
    text = redact_secrets(text)
    with suppress(OSError):  # the log's disk may be full
        print(text, flush=True)
    console = get_console()
    if console is not None:
        prefix = CLEAR_LINE if console.isatty() else ""
        print(prefix + text, file=console, flush=True)


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class ProgressReporter:
    """Shows a progress bar in a terminal. Without a terminal, prints at most one line per `LOG_INTERVAL_SECONDS`."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._start_time = time.monotonic()
        self._last_print_time = self._start_time
        self._line = ""
        self.completed_count = 0
        console = get_console()
        self._bar = None
        if console is not None and console.isatty():
            self._bar = tqdm(desc=f"  {label}", total=total, unit=f" {unit}", file=console, leave=False, miniters=0)

    def __enter__(self) -> Self:
        self.advance(0)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if exception_type is None:
            print_status(f"{self._line} ({format_duration(time.monotonic() - self._start_time)})")

    def advance(self, count: int, suffix: str = "") -> None:
        self.completed_count += count
        count_text = f"{self.completed_count:,}"
        if self._total:
            count_text += f"/{self._total:,}"
        self._line = f"  {self._label}: {count_text} {self._unit}"
        if suffix:
            self._line += f", {suffix}"
        if self._bar is not None:
            self._bar.set_postfix_str(suffix, refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._last_print_time > LOG_INTERVAL_SECONDS:
            self._last_print_time = time.monotonic()
            print_status(self._line)
