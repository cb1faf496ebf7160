"""Resolution of a file, a directory, a glob or a Hub dataset to a list of file URLs."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fsspec.utils import compressions, infer_compression

from rerank_ray.errors import UserError
from rerank_ray.settings import format_suggestion
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory, find_output_directories

FORMAT_BY_EXTENSION = {
    "parquet": "parquet",
    "pq": "parquet",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "csv",
    "tab": "csv",
    "xlsx": "xlsx",
    "xlsm": "xlsx",
}
UNSUPPORTED_EXTENSIONS = ("xls", "ods", "doc", "docx", "odt", "rtf", "pdf", "ppt", "pptx")
_METADATA_FILE_NAMES = ("stats.json", "dataset_info.json", "dataset_infos.json", "state.json")
MAX_NAMED_FILES = 20  # skipped files per reason and extension
_READ_ADVICE = "to read a file, list it in `path`"
_HIDDEN_REASON = f"the name starts with `.`, `_` or `~$`; {_READ_ADVICE}"
_OUTPUT_REASON = "the output of a run"


class SkippedFile(NamedTuple):
    directory: str
    reason: str
    path: str  # relative to `directory`; it ends in a slash if an entire subdirectory is skipped

    @property
    def url(self) -> str:
        return f"{self.directory}/{self.path}"


class TableFiles(NamedTuple):
    urls: list[str]
    skipped: list[SkippedFile]


class _DirectoryListing(NamedTuple):
    input_paths: list[str]
    output_paths: set[str]  # files, and directories with a trailing slash


class HubFiles(NamedTuple):
    urls: list[str]
    class_names: dict[str, list[str]]  # by column


def get_compression(url: str) -> str | None:
    return infer_compression(filesystem.get_file_name(url))


def get_extension(url: str) -> str:
    """Return the last extension that is not a compression format, in lowercase, or "" if there is none."""
    extensions = filesystem.get_file_name(url).lower().split(".")[1:]
    for extension in reversed(extensions):
        if extension not in compressions:
            return extension
    return ""


def is_hidden(relative_path: str) -> bool:
    return any(component.startswith((".", "_", "~$")) for component in relative_path.split("/"))


def is_table_file(relative_path: str) -> bool:
    return (
        get_extension(relative_path) in FORMAT_BY_EXTENSION
        and not is_hidden(relative_path)
        and filesystem.get_file_name(relative_path) not in _METADATA_FILE_NAMES
    )


def list_input_files(directory: str) -> list[str]:
    """Return the relative paths of the files under `directory`, except what any run has written there."""
    return _list_directory(directory).input_paths


def find_table_files(path: str) -> list[str]:
    """Return the URLs for `path`, which is a file, a directory of tables or a glob."""
    return discover_table_files(path).urls


def discover_table_files(path: str) -> TableFiles:
    """Like `find_table_files`, but also return the files that are left out."""
    url = filesystem.resolve_url(path)
    with filesystem.translate_read_errors(url):
        if filesystem.is_directory(url):
            files = _select_tables(url)
            problem = f"{url} contains no table with any of the extensions {', '.join(FORMAT_BY_EXTENSION)}."
        elif filesystem.exists(url):
            return TableFiles([url], [])
        elif not url.startswith("http") and (matches := filesystem.glob_files(url)):
            files = _exclude_outputs(url, matches)
            problem = f"{url} matches only the output of a run. To read that, start the path with its directory."
        else:
            raise FileNotFoundError(url)
    if not files.urls:
        raise UserError(" ".join([problem, *format_skipped_files(files.skipped)]))
    return files


def _list_directory(directory: str) -> _DirectoryListing:
    paths = filesystem.list_files_recursively(directory)
    output_paths = find_output_directories(directory, paths)
    if "" in output_paths:  # the user's files are beside the output
        output_paths = (output_paths - {""}) | OutputDirectory(directory).list_own_paths()
    listing = _DirectoryListing([], set())
    for path in paths:
        if output_path := next((prefix for prefix in _iter_prefixes(path) if prefix in output_paths), None):
            listing.output_paths.add(path if path == output_path else f"{output_path}/")
        else:
            listing.input_paths.append(path)
    return listing


def _iter_prefixes(relative_path: str) -> Iterator[str]:
    """Yield `a`, `a/b` and `a/b/c` for `a/b/c`."""
    return itertools.accumulate(relative_path.split("/"), lambda prefix, name: f"{prefix}/{name}")


def _select_tables(directory: str) -> TableFiles:
    input_paths, output_paths = _list_directory(directory)
    urls = []
    reason_by_path = dict.fromkeys(output_paths, _OUTPUT_REASON)
    for path in input_paths:
        if is_table_file(path):
            urls.append(f"{directory}/{path}")
        elif hidden_path := next(filter(is_hidden, _iter_prefixes(path)), None):
            reason_by_path[path if path == hidden_path else f"{hidden_path}/"] = _HIDDEN_REASON
        elif get_extension(path) in UNSUPPORTED_EXTENSIONS:
            reason_by_path[path] = "unsupported format; save a table as .xlsx or CSV"
        elif get_extension(path) in FORMAT_BY_EXTENSION:
            reason_by_path[path] = f"the name of a metadata file; {_READ_ADVICE}"
        else:
            reason_by_path[path] = f"not the extension of a table; {_READ_ADVICE}"
    return TableFiles(urls, [SkippedFile(directory, reason, path) for path, reason in reason_by_path.items()])


def _exclude_outputs(pattern: str, matches: list[str]) -> TableFiles:
    """`**` descends like a directory, so it skips outputs too. Any other glob that reaches one is deliberate."""
    if "**" not in pattern:
        return TableFiles(matches, [])
    directory = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    output_paths = find_output_directories(directory, filesystem.list_files_recursively(directory)) - {""}
    skipped = [SkippedFile(directory, _OUTPUT_REASON, f"{path}/") for path in output_paths]
    excluded_prefixes = tuple(file.url for file in skipped)
    return TableFiles([url for url in matches if not url.startswith(excluded_prefixes)], skipped)


def format_skipped_files(files: Iterable[SkippedFile]) -> list[str]:
    """Return one sentence per directory and reason."""
    groups = itertools.groupby(sorted(set(files)), lambda file: (file.directory, file.reason))
    return [
        f"Skipped in {directory} ({reason}): {format_file_names(file.path for file in group)}."
        for (directory, reason), group in groups
    ]


def format_file_names(paths: Iterable[str]) -> str:
    """Return `paths` as text. Long lists are cut per extension, so that none hides another."""
    paths_by_extension = defaultdict(list)
    for path in paths:
        paths_by_extension[get_extension(path)].append(path)
    names = []
    for extension, extension_paths in paths_by_extension.items():
        names += extension_paths[:MAX_NAMED_FILES]
        if len(extension_paths) > MAX_NAMED_FILES:
            names.append(f"{len(extension_paths) - MAX_NAMED_FILES:,} more with the extension '{extension}'")
    return ", ".join(names)


def find_hub_files(
    dataset: str, config: str | None, splits: Sequence[str], data_files: Sequence[str], revision: str | None
) -> HubFiles:
    """Return the files of `splits` (all splits if empty). The datasets library resolves them but does not read them."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(
            os.path.expanduser(dataset), config, data_files=list(data_files) or None, revision=revision
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"dataset {dataset} cannot be opened: {error}") from None
    urls_by_split = {str(split): urls for split, urls in builder.config.data_files.items()}
    for split in splits:
        if split not in urls_by_split:
            raise UserError(f"dataset {dataset} has no split '{split}'; {format_suggestion(split, urls_by_split)}")

    urls = [filesystem.resolve_url(url) for split in splits or urls_by_split for url in urls_by_split[split]]
    features = builder.info.features or {}
    class_names = {
        name: feature.names for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)
    }
    return HubFiles(urls, class_names)
