"""Redirect what libraries print to the run's log, so that the console shows only status lines."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO

from rerank_ray.errors import redact_secrets
from rerank_ray.storage import filesystem

_console: IO[str] | None = None


def get_console() -> IO[str] | None:
    """Return the original stdout inside `capture_output`, and None outside it."""
    return _console


@contextmanager
def capture_output(log_url: str) -> Iterator[None]:
    """Append stdout and stderr to `log_url`. File descriptors are redirected, because Ray's core is native code."""
    global _console
    with ExitStack() as stack:
        log_path = log_url
        if not filesystem.is_local(log_url):
            log_path = stack.enter_context(tempfile.TemporaryDirectory()) + "/run.log"
            with suppress(FileNotFoundError):
                filesystem.copy_file(log_url, log_path)
            stack.callback(filesystem.copy_file, log_path, log_url)
        log_file = stack.enter_context(open(log_path, "ab"))
        stack.callback(_redact_log, log_path)
        console = sys.stdout
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved_descriptor = os.dup(descriptor)
            stack.callback(os.close, saved_descriptor)
            stack.callback(os.dup2, saved_descriptor, descriptor)
            if stream is sys.__stdout__:
                console = stack.enter_context(
                    open(saved_descriptor, "w", encoding=console.encoding, errors="replace", closefd=False)
                )
            os.dup2(log_file.fileno(), descriptor)
        # Libraries cache the first stream that they see, so it must stay open after the log is closed.
        stack.enter_context(redirect_stdout(sys.__stdout__))
        stack.enter_context(redirect_stderr(sys.__stderr__))
        stack.callback(_flush_stdout)
        _console = console
        try:
            yield
        finally:
            _console = None


def _flush_stdout() -> None:
    with suppress(OSError):
        sys.stdout.flush()


def _redact_log(log_path: str) -> None:
    """Libraries print URLs with their credentials. Redact the whole log, since an earlier run may have been killed."""
    with suppress(OSError), open(log_path, "r+b") as log_file:
        text = redact_secrets(log_file.read().decode(errors="replace"))
        log_file.seek(0)
        log_file.write(text.encode())
        log_file.truncate()
