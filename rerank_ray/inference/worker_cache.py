"""Keep a loaded model in a Ray worker process between the tasks that use it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ExpiringCache[Value]:
    """Holds one value, and frees it when it has not been used for `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._values: dict[str, Value] = {}
        self._timer: threading.Timer | None = None

    @contextmanager
    def use_value(self, key: str, create_value: Callable[[], Value]) -> Iterator[Value]:
        """Yield the value of `key`. Another key's value is freed first, so that two are never in memory."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if key not in self._values:
            self._free_value()
            self._values[key] = create_value()
        try:
            yield self._values[key]
        finally:
            self._timer = threading.Timer(self._timeout_seconds, self._free_value)
            self._timer.daemon = True
            self._timer.start()

    def _free_value(self) -> None:
        if self._values:
            self._values.clear()
            gc.collect()  # a model may have reference cycles
