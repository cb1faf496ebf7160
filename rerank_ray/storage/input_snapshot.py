"""Detection of input files that change between a stage's fingerprint and the publication of its result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rerank_ray.errors import UserError


class InputSnapshot:
    """The size and modification time that each local input file had when its digest was computed."""

    def __init__(self) -> None:
        self.version_by_path: dict[str, tuple[int, int] | None] = {}

    @contextmanager
    def record_files(self) -> Iterator[None]:
        """Add each file that `record_file` is called with during the block."""
        token = _recording_snapshot.set(self)
        try:
            yield
        finally:
            _recording_snapshot.reset(token)

    @contextmanager
    def require_unchanged(self) -> Iterator[None]:
        """Raise UserError if a file has changed before or during the block, even if the block fails as a result."""
        self._check_versions()
        try:
            yield
        except Exception:
            self._check_versions()
            raise
        self._check_versions()

    def _check_versions(self) -> None:
        for path, version in self.version_by_path.items():
            if _read_version(path) != version:
                raise UserError(
                    f"{path} was modified during the run. Run again when nothing writes to it, or use a copy."
                )


_recording_snapshot: ContextVar[InputSnapshot | None] = ContextVar("recording_snapshot", default=None)


def record_file(path: str) -> None:
    if snapshot := _recording_snapshot.get():
        snapshot.version_by_path.setdefault(path, _read_version(path))


def _read_version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
