"""Reading of text files line by line, with a limit on the line length."""

import codecs
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fsspec.compression import compr

from rerank_ray.formats.file_discovery import get_compression
from rerank_ray.formats.text_encoding import Encoding, get_codec_name, make_encoding_error
from rerank_ray.storage import filesystem

MAX_LINE_CHARACTERS = 16_000_000
LINE_TOO_LONG_MESSAGE = f"the line has more than {MAX_LINE_CHARACTERS:,} characters"
UNDECODABLE_PATTERN = re.compile("[\ud800-\udfff]")


@contextmanager
def open_bytes(url: str) -> Iterator[IO[bytes]]:
    """Open `url` for reading, and decompress it if its extension is that of a compression format."""
    with filesystem.translate_read_errors(url), filesystem.open_file(url) as file:
        try:
            yield compr[get_compression(url)](file, mode="rb")
        except zlib.error as error:
            raise OSError(error) from None


@contextmanager
def open_text(url: str, encoding: Encoding) -> Iterator[IO[str]]:
    """Open `url` as text. Undecodable bytes become surrogates, so that they fail their row and not the run."""
    codec_name = get_codec_name(url, encoding)
    is_utf8 = codecs.lookup(codec_name).name == "utf-8"
    with open_bytes(url) as file:
        try:
            yield io.TextIOWrapper(file, "utf-8-sig" if is_utf8 else codec_name, errors="surrogateescape")
        except UnicodeError:
            raise make_encoding_error(url, codec_name) from None


def read_lines(url: str, encoding: Encoding) -> Iterator[str | None]:
    """Yield each line, or None for a line over MAX_LINE_CHARACTERS, which is never loaded in full."""
    with open_text(url, encoding) as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) < MAX_LINE_CHARACTERS or line.endswith("\n"):
                yield line
                continue
            while line and not line.endswith("\n"):
                line = file.readline(MAX_LINE_CHARACTERS)
            yield None


def read_first_lines(url: str, encoding: Encoding, max_line_count: int = 1000) -> list[str | None]:
    """Return the first lines of `url`. Raise UserError if they show that `encoding` is wrong."""
    lines = []
    character_count = 0
    for line in itertools.islice(read_lines(url, encoding), max_line_count):
        lines.append(line)
        character_count += len(line or "")
        if character_count > MAX_LINE_CHARACTERS:
            break

    non_ascii_lines = [line for line in lines if line and not line.isascii()]
    undecodable_count = sum(1 for line in non_ascii_lines if UNDECODABLE_PATTERN.search(line))
    # Among more than 20 lines, a single undecodable one is a malformed row and not a wrong encoding.
    tolerated_count = 1 if len(lines) > 20 else 0
    has_null_bytes = lines and "\0" in (lines[0] or "")[:4]  # UTF-16 or UTF-32
    if has_null_bytes or undecodable_count > max(len(non_ascii_lines) / 2, tolerated_count):
        raise make_encoding_error(url, get_codec_name(url, encoding))
    return lines
