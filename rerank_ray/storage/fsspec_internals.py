"""Uses of fsspec's private APIs."""

import fsspec
from fsspec.spec import AbstractBufferedFile


def strip_protocol(filesystem: fsspec.AbstractFileSystem, url: str) -> str:
    """Return `url` in the form of the paths that `filesystem` lists."""
    return filesystem._strip_protocol(url)


def abort_upload(file: AbstractBufferedFile) -> None:
    file.discard()
    file.closed = True  # otherwise the finalizer would upload the partial file
