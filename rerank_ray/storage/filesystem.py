"""File operations by URL: local disk, object store, HTTP or the Hugging Face Hub."""

import functools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal

import fsspec
import pyarrow as pa
import xxhash

from rerank_ray.errors import UserError
from rerank_ray.storage import fsspec_internals, input_snapshot, shared_paths

CHUNK_BYTES = 4 << 20


def is_local(url: str) -> bool:
    return "://" not in url


def resolve_url(url: str) -> str:
    """Make a local path absolute, because workers and the driver have different working directories."""
    url = url.removeprefix("file://")
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url))
    return url.rstrip("/")


def get_file_name(url: str) -> str:
    """Return the last path component, without the query string of an HTTP URL."""
    if url.startswith("http"):
        url = url.partition("?")[0]
    return url.rpartition("/")[2]


def get_filesystem(url: str) -> fsspec.AbstractFileSystem:
    protocol = "file" if is_local(url) else url.partition("://")[0]
    try:
        if protocol == "hf":
            return fsspec.filesystem("hf")
        if protocol == "s3":
            _retry_refused_s3_connections()
        # Other processes write to the same directories, so a cached listing would be stale.
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError:
        raise UserError(f"{url}: install the '{protocol}' extra to use it: pip install '.[{protocol}]'") from None
    except ValueError:
        raise UserError(f"{url}: {protocol}:// is not a known storage protocol") from None


@functools.cache
def _retry_refused_s3_connections() -> None:
    """s3fs retries a dropped connection, but not one that cannot be opened. gcsfs and the Hub's client retry both."""
    import s3fs
    from botocore.exceptions import EndpointConnectionError

    s3fs.add_retryable_error(EndpointConnectionError)


def open_file(url: str, mode: str = "rb") -> IO[bytes]:
    """Open a file in a binary `mode`. For writing, create its parent directories."""
    if not is_local(url):
        return get_filesystem(url).open(url, mode)
    if "r" not in mode:
        os.makedirs(os.path.dirname(url), exist_ok=True)
    return open(url, mode)


@contextmanager
def translate_read_errors(url: str) -> Iterator[None]:
    """Raise a failure to read the input file `url` as UserError, since the user can fix it."""
    try:
        yield
    except FileNotFoundError as error:
        if url.startswith("hf://") and error.__cause__:  # the Hub's reason, such as a private dataset or a bad revision
            raise UserError(f"{url}: cannot be read: {' '.join(str(error.__cause__).split())}") from None
        raise UserError(f"{url}: no such file or directory") from None
    except (OSError, EOFError, pa.ArrowInvalid) as error:
        raise UserError(f"{url}: cannot be read: {error}") from error


def exists(url: str) -> bool:
    return get_filesystem(url).exists(url)


def is_directory(url: str) -> bool:
    return not url.startswith("http") and get_filesystem(url).isdir(url)


def get_file_size(url: str) -> int | None:
    """Return the size in bytes, or None if the file does not exist."""
    try:
        return get_filesystem(url).size(url)
    except FileNotFoundError, NotADirectoryError:
        return None


def list_files_recursively(directory: str) -> list[str]:
    """Return sorted paths relative to `directory`."""
    filesystem = get_filesystem(directory)
    prefix_length = len(fsspec_internals.strip_protocol(filesystem, directory)) + 1
    return sorted(path[prefix_length:] for path in filesystem.find(directory) if len(path) > prefix_length)


def list_directory(directory: str) -> list[str]:
    """Return the sorted names of its files and subdirectories, or [] if `directory` does not exist."""
    try:
        paths = get_filesystem(directory).ls(directory, detail=False)
    except FileNotFoundError:
        return []
    return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)


def glob_files(pattern: str) -> list[str]:
    """Return the sorted URLs of the files that match `pattern`."""
    filesystem = get_filesystem(pattern)
    paths = [path for path, info in filesystem.glob(pattern, detail=True).items() if info["type"] != "directory"]
    if is_local(pattern):
        return sorted(paths)
    return sorted(filesystem.unstrip_protocol(path) for path in paths)


def compute_digest(url: str) -> str:
    """Return a digest of the file's content only, so that a copy of the file gives the same fingerprint."""
    with translate_read_errors(url):
        if is_local(url):
            # Stage fingerprints need a digest of every input file, so this registers all of them.
            input_snapshot.record_file(url)
            shared_paths.register_shared_path(url, get_file_size(url))
        else:
            info = get_filesystem(url).info(url)
            for checksum_key in ("ETag", "crc32c", "blob_id"):
                if info.get(checksum_key):
                    return str(info[checksum_key])
        hasher = xxhash.xxh3_128()
        with open_file(url) as file:
            while chunk := file.read(CHUNK_BYTES):
                hasher.update(chunk)
        return hasher.hexdigest()


@contextmanager
def open_atomic(url: str) -> Iterator[IO[bytes]]:
    """Open `url` for writing. Readers never see a partial file, even when Ray retries the writing task.

    An upload to an object store is already atomic, so only local files need a temporary file and a rename.
    """
    if not is_local(url):
        file = open_file(url, "wb")
        try:
            yield file
        except BaseException:
            fsspec_internals.abort_upload(file)
            raise
        file.close()
        return
    directory, file_name = os.path.split(url)
    temporary_path = f"{directory}/.{file_name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        with open_file(temporary_path, "wb") as file:
            yield file
        os.replace(temporary_path, url)
    except BaseException:
        remove_file(temporary_path)
        raise


def write_text(url: str, text: str) -> None:
    with open_atomic(url) as file:
        file.write(text.encode())


def write_json(url: str, value: object) -> None:
    write_text(url, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_bytes(url: str) -> bytes | None:
    """Return None if the file does not exist."""
    try:
        return get_filesystem(url).cat_file(url)
    except FileNotFoundError, NotADirectoryError:
        return None


def read_json(url: str) -> Any:
    """Return None if the file does not exist."""
    content = read_bytes(url)
    return None if content is None else json.loads(content)


def write_arrow(url: str, table: pa.Table) -> None:
    """Write uncompressed Arrow IPC, so that a reader of a scratch table loads only the columns or rows it needs."""
    with open_atomic(url) as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def read_arrow(url: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Read `columns` (default: all) of an Arrow IPC file. A local file is memory-mapped."""
    if is_local(url):
        table = pa.ipc.open_file(pa.memory_map(url)).read_all()
    else:
        with get_filesystem(url).open(url, cache_type="none") as file:
            stored_columns = pa.ipc.open_file(file).schema.names
            requested_columns = columns or stored_columns
            options = pa.ipc.IpcReadOptions(included_fields=[stored_columns.index(name) for name in requested_columns])
            table = pa.ipc.open_file(file, options=options).read_all()
    return table.select(columns) if columns else table


@contextmanager
def use_local_path(url: str, mode: Literal["r", "w"]) -> Iterator[str]:
    """Yield a path for a library that supports only local files.

    A remote file is downloaded before the block in mode "r", and uploaded after it in mode "w".
    """
    if is_local(url):
        os.makedirs(os.path.dirname(url), exist_ok=True)
        yield url
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        local_path = f"{temporary_directory}/{get_file_name(url)}"
        if mode == "r":
            copy_file(url, local_path)
        yield local_path
        if mode == "w":
            copy_file(local_path, url)


def copy_file(source_url: str, target_url: str) -> None:
    concatenate_files([source_url], target_url)


def concatenate_files(source_urls: Sequence[str], target_url: str) -> None:
    with open_atomic(target_url) as writer:
        for source_url in source_urls:
            with open_file(source_url) as reader:
                shutil.copyfileobj(reader, writer, CHUNK_BYTES)


def move_file(source_url: str, target_url: str) -> None:
    """Move a file within one filesystem. Object stores cannot rename, so there the file is copied and removed."""
    if is_local(source_url):
        os.makedirs(os.path.dirname(target_url), exist_ok=True)
        shutil.move(source_url, target_url)
    else:
        get_filesystem(source_url).cp_file(source_url, target_url)
        remove_file(source_url)


def remove_file(url: str) -> None:
    """Remove the file if it exists."""
    with suppress(FileNotFoundError, NotADirectoryError):
        get_filesystem(url).rm_file(url)


def remove_directory(url: str) -> None:
    """Remove the directory and its contents if it exists."""
    with suppress(FileNotFoundError):
        if is_local(url):
            shutil.rmtree(url)
        else:
            get_filesystem(url).rm(url, recursive=True)


def remove_empty_parents(url: str, root: str) -> None:
    """Remove the empty local directories between the removed file `url` and `root`, which is kept."""
    if not is_local(url):
        return
    directory = os.path.dirname(url)
    with suppress(OSError):  # rmdir fails at the first non-empty directory
        while directory != root:
            os.rmdir(directory)
            directory = os.path.dirname(directory)
