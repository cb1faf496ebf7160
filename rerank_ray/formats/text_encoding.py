"""The `encoding` setting: one codec for all files, or a mapping from file patterns to codecs."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from rerank_ray.errors import UserError

DEFAULT_ENCODING = "utf-8"
ALL_FILES_PATTERN = "*"

Encoding = str | dict[str, str]


def get_codec_name(url: str, encoding: Encoding, declared_codec_name: str | None = None) -> str:
    """Return the codec of the longest pattern that matches the end of `url`.

    `declared_codec_name`, which the file itself gives, takes precedence over the codec for all files only.
    """
    codec_by_pattern = _as_mapping(encoding)
    matching_patterns = [
        pattern for pattern in codec_by_pattern if pattern != ALL_FILES_PATTERN and _matches_pattern(url, pattern)
    ]
    if matching_patterns:
        return codec_by_pattern[max(sorted(matching_patterns), key=len)]
    return declared_codec_name or codec_by_pattern.get(ALL_FILES_PATTERN, DEFAULT_ENCODING)


def is_text_codec(codec_name: str) -> bool:
    try:
        "".encode(codec_name)  # unlike `codecs.lookup`, this rejects transforms such as base64
    except LookupError, ValueError:
        return False
    return True


def iter_encoding_errors(encoding: Encoding) -> Iterator[str]:
    for pattern, codec_name in _as_mapping(encoding).items():
        if not PurePosixPath(pattern).parts:
            yield f"encoding: '{pattern}' is not a file name or a glob"
        if not is_text_codec(codec_name):
            yield f"'{codec_name}' is not a known encoding"


def parse_encoding_arguments(arguments: Sequence[str]) -> Encoding:
    """Return the setting for command-line values of the form `CODEC` or `PATTERN=CODEC`."""
    codec_by_pattern = {}
    for argument in arguments:
        pattern, _, codec_name = argument.rpartition("=")
        codec_by_pattern[pattern or ALL_FILES_PATTERN] = codec_name
    if codec_by_pattern.keys() <= {ALL_FILES_PATTERN}:
        return codec_by_pattern.get(ALL_FILES_PATTERN, DEFAULT_ENCODING)
    return codec_by_pattern


def make_encoding_error(url: str, codec_name: str) -> UserError:
    """The advice names the file, since one codec for a whole directory would garble its other files."""
    path = _remove_query_string(url)
    return UserError(
        f"{path} is not {codec_name} text. Save it as UTF-8, or give its encoding, such as cp1251 (Russian), cp1250 "
        f"(Polish), gb18030 (Chinese) or utf-16: `encoding: {{{json.dumps(path, ensure_ascii=False)}: cp1251}}` in a "
        f"recipe, or `--encoding {shlex.quote(f'{path}=cp1251')}` for `init`. A glob in place of the path covers "
        "several files."
    )


def _as_mapping(encoding: Encoding) -> dict[str, str]:
    return {ALL_FILES_PATTERN: encoding} if isinstance(encoding, str) else encoding


def _matches_pattern(url: str, pattern: str) -> bool:
    path = _remove_query_string(url)
    # A file name may contain glob characters, such as brackets.
    return f"/{path}".endswith(f"/{pattern}") or PurePosixPath(path).match(pattern)


def _remove_query_string(url: str) -> str:
    return url.partition("?")[0] if url.startswith("http") else url
