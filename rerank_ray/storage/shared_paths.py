"""A local path must refer to the same file on every node. Each worker checks this before its first task."""

import functools
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rerank_ray.errors import UserError

MAX_REGISTERED_FILES = 200

# Path to size in bytes. None marks a mutable file, of which only the existence is checked.
type FileSizes = Mapping[str, int | None]

_registered_files: dict[str, int | None] | None = None  # None outside `require_shared_paths`


def register_shared_path(path: str, size: int | None = None) -> None:
    """Record that workers need the local file `path`. Does nothing outside a `require_shared_paths` block.

    One file per directory is enough to check the mount.
    """
    if _registered_files is None or "://" in path:
        return
    if size is not None and len(_registered_files) >= MAX_REGISTERED_FILES:
        return
    if os.path.dirname(path) not in map(os.path.dirname, _registered_files):
        _registered_files[path] = size


@contextmanager
def require_shared_paths(files: FileSizes | None = None) -> Iterator[FileSizes]:
    """Start a new registry with `files` for the duration of the block. The yielded mapping is that registry."""
    global _registered_files
    previous_files = _registered_files
    _registered_files = dict(files or {})
    try:
        yield _registered_files
    finally:
        _registered_files = previous_files


def make_shared_path_check() -> Callable[[], None]:
    """Capture the registry on the driver, and return a function that checks its files on a worker."""
    files = _registered_files or {}
    return functools.partial(_check_shared_paths, tuple(files.items()))


@functools.lru_cache(16)
def _check_shared_paths(files: tuple[tuple[str, int | None], ...]) -> None:
    for path, expected_size in files:
        if not os.path.isfile(path) or expected_size not in (None, os.path.getsize(path)):
            raise UserError(
                f"the node {socket.gethostname()} does not share {path.partition('/.work/')[0]} with the head. "
                "Use an s3:// or gs:// URL, or mount one shared directory at the same path on every node."
            )
