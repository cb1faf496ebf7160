"""Selection of a collection's files: which file has which role, and which files are not read."""

import itertools
import re
from contextlib import suppress

from rerank_ray.collections import file_patterns, join_keys
from rerank_ray.collections.document_reader import is_document_file, is_repository_metadata_file
from rerank_ray.collections.file_patterns import (
    FALLBACK_ROLE_PATTERNS,
    FILE_ROLE_PATTERNS,
    SINGLE_TABLE_ROLE,
    contains_word,
)
from rerank_ray.errors import UserError
from rerank_ray.formats import trec
from rerank_ray.formats.file_discovery import (
    FORMAT_BY_EXTENSION,
    UNSUPPORTED_EXTENSIONS,
    find_table_files,
    format_file_names,
    get_extension,
    is_hidden,
    is_table_file,
    list_input_files,
)
from rerank_ray.formats.line_reader import read_lines
from rerank_ray.formats.settings import CollectionSettings
from rerank_ray.formats.text_encoding import Encoding
from rerank_ray.storage import filesystem

ROLES_WITH_PATH_SETTING = ("corpus", "queries", "qrels", "run")
MAX_JOINED_TABLES = 20  # bounds the number of headers that are read to find a join
_SAMPLE_LINE_COUNT = 20
_TABLE_LINE_PATTERN = re.compile(r"\S+\t+\S.*", re.S)
_TABLE_HEADER_PATTERN = re.compile(r"(?i)[\w-]*id[,;|][\w,;|-]+\s*")


class MixedDirectoryError(UserError):
    """A directory contains both documents and tables, so its corpus is ambiguous."""


class MissingCorpusError(UserError):
    """A directory has qrels, so it is no directory of plain tables, but none of its files is the corpus."""


class FileSelection:
    """The files of one collection. The `add_*` methods fill it."""

    def __init__(self, settings: CollectionSettings, default_split: str) -> None:
        self.urls_by_role: dict[str, list[str]] = {}  # by a key of FILE_ROLE_PATTERNS, SINGLE_TABLE_ROLE or "run"
        self.documents_directory = ""
        self.document_paths: list[str] = []  # relative to `documents_directory`
        self.split = settings.split or default_split
        self._settings = settings
        self._default_split = default_split
        self._listed_path_by_url: dict[str, str] = {}
        explicit_paths = filter(None, map(settings.get_file_path, ROLES_WITH_PATH_SETTING))
        self._explicit_urls = set(map(filesystem.resolve_url, explicit_paths))

    @property
    def skipped_paths(self) -> list[str]:
        """The files of the listed directories that have no role, except a repository's README and the like."""
        read_urls = set(itertools.chain(*self.urls_by_role.values()))
        read_urls.update(f"{self.documents_directory}/{path}" for path in self.document_paths)
        skipped_paths = [path for url, path in self._listed_path_by_url.items() if url not in read_urls]
        return [path for path in skipped_paths if is_table_file(path) or not is_repository_metadata_file(path)]

    def add_collection_path(self) -> None:
        """Add the files that `path` or `dataset` refers to."""
        settings = self._settings
        if settings.dataset:
            revision_suffix = f"@{settings.revision}" if settings.revision else ""
            root = filesystem.resolve_url(f"hf://datasets/{settings.dataset}{revision_suffix}")
        elif settings.path:
            root = filesystem.resolve_url(str(settings.path))
        else:
            return
        with filesystem.translate_read_errors(root):
            is_directory = filesystem.is_directory(root)
        if is_directory:
            self.add_directory(root, self._list_files(root))
        else:
            self.urls_by_role[SINGLE_TABLE_ROLE] = find_table_files(root)

    def add_file_paths(self) -> None:
        """Add the files that `corpus`, `queries`, `qrels` and `run` refer to."""
        for file_role in ROLES_WITH_PATH_SETTING:
            if not (path := self._settings.get_file_path(file_role)):
                continue
            root = filesystem.resolve_url(path)
            is_directory = filesystem.is_directory(root)
            if is_directory:
                paths = self._list_files(root)
                if file_role == "corpus" and self._add_explicit_documents(root, paths):
                    continue
            urls = find_table_files(path)
            if is_directory and file_role != "run":
                paths = self._select_split([url.removeprefix(f"{root}/") for url in urls], root, file_role)
                urls = [f"{root}/{path}" for path in paths]
            self.urls_by_role[file_role] = urls

    def add_directory(self, root: str, paths: list[str]) -> None:
        """Add those of `paths`, which are relative to `root`, that belong to the requested subset and split."""
        settings = self._settings
        paths = [path for path in paths if f"{root}/{path}" not in self._explicit_urls]
        table_paths = self._find_tables(root, paths)
        if not settings.get_file_path("corpus"):
            self._add_documents(root, sorted(set(paths) - set(table_paths)), table_paths)
        table_paths = file_patterns.select_subset_files(table_paths, root, settings.subset)

        paths_by_role = self._assign_roles(root, table_paths)
        if not (paths_by_role["corpus"] or self.document_paths or settings.get_file_path("corpus")):
            if settings.qrels or any(contains_word(path, "qrels") for path in table_paths):
                raise MissingCorpusError(
                    f"{root} has qrels and no corpus. Set `corpus: FILE`. Found: {format_file_names(paths)}."
                )
            paths_by_role = {SINGLE_TABLE_ROLE: self._select_split(table_paths, root, SINGLE_TABLE_ROLE)}
        else:
            paths_by_role = self._select_splits(root, paths_by_role)
        for file_role, role_paths in paths_by_role.items():
            self.urls_by_role[file_role] = [f"{root}/{path}" for path in role_paths]

    def _list_files(self, directory: str) -> list[str]:
        with filesystem.translate_read_errors(directory):
            paths = list_input_files(directory)
        paths = [path for path in paths if not re.search(r"(^|/)(\.|~\$)", path)]
        self._listed_path_by_url |= {f"{directory}/{path}": path for path in paths}
        return paths

    def _find_tables(self, root: str, paths: list[str]) -> list[str]:
        """Return the tables, and the plain text files that have both the name and the lines of qrels or queries."""
        settings = self._settings
        table_paths = [path for path in paths if is_table_file(path)]
        text_paths = [path for path in paths if _may_be_plain_text_table(path)]

        qrels_encoding = settings.resolve_table_options("qrels").encoding
        named_paths = [path for path in text_paths if contains_word(path, "qrels?")]
        table_paths += [path for path in named_paths if _has_qrels_lines(f"{root}/{path}", qrels_encoding)]

        # A numbered list of topics is a document, unless there are qrels that could refer to it.
        has_qrels = settings.qrels or any(_has_role_word(path, "qrels") for path in table_paths)
        word_pattern = FALLBACK_ROLE_PATTERNS["queries"] if has_qrels else "queries"
        queries_encoding = settings.resolve_table_options("queries").encoding
        named_paths = [path for path in text_paths if contains_word(path, word_pattern)]
        table_paths += [path for path in named_paths if _has_table_lines(f"{root}/{path}", queries_encoding)]
        return sorted(set(table_paths))

    def _add_documents(self, root: str, other_paths: list[str], table_paths: list[str]) -> None:
        """Add the documents among `other_paths`, unless one of `table_paths` is the corpus."""
        document_paths = [path for path in other_paths if is_document_file(path)]
        if table_paths and all(map(is_repository_metadata_file, document_paths)):
            return
        # A table under docs/ is more likely to be one more document than the corpus.
        names = [re.sub(r"docs/|documents/", "", path) for path in table_paths]
        if not document_paths or any(file_patterns.matches_file_role(name, "corpus") for name in names):
            return
        for path in table_paths:
            if is_table_file(path) and not contains_word(path, "queries|topics|qrels"):
                raise MixedDirectoryError(
                    f"{root} contains both documents, such as {document_paths[0]}, and tables, such as {path}. "
                    "Set `path` to a table, or replace `path` with `corpus` to use the directory's documents."
                )
        self.documents_directory = root
        self.document_paths = document_paths

    def _add_explicit_documents(self, directory: str, paths: list[str]) -> bool:
        """Add the documents of the directory that `corpus` refers to, and return whether there are any."""
        paths = [path for path in paths if f"{directory}/{path}" not in self._explicit_urls]
        document_paths = [path for path in paths if is_document_file(path)]
        if any(map(is_table_file, paths)) and all(map(is_repository_metadata_file, document_paths)):
            return False
        self.documents_directory = directory
        self.document_paths = document_paths
        return bool(document_paths)

    def _assign_roles(self, root: str, paths: list[str]) -> dict[str, list[str]]:
        """Return `paths` by role, for all splits. Names decide, or else the id columns that the tables share."""
        paths_by_role = {
            file_role: [path for path in paths if file_patterns.matches_file_role(path, file_role)]
            for file_role in FILE_ROLE_PATTERNS
        }
        if self.document_paths:  # queries and qrels may be under a directory such as docs/
            paths_by_role["corpus"] = []
        # In `queries/qrels.tsv` or `docs/qrels.tsv`, the word "qrels" is more specific than the other one.
        qrels_paths = [path for path in paths if contains_word(path, "qrels")]
        for file_role, role_paths in paths_by_role.items():
            paths_by_role[file_role] = [path for path in role_paths if path not in qrels_paths]
        other_paths = {path for file_role in ("corpus", "queries", "top_ranked") for path in paths_by_role[file_role]}
        paths_by_role["qrels"] = qrels_paths or [path for path in paths_by_role["qrels"] if path not in other_paths]

        for file_role in ("qrels", "queries"):  # in this order, because `query_labels.csv` has qrels
            if not paths_by_role[file_role]:
                assigned_paths = set(itertools.chain(*paths_by_role.values()))
                free_paths = [path for path in paths if path not in assigned_paths]
                paths_by_role[file_role] = [path for path in free_paths if _has_role_word(path, file_role)]

        is_complete = all(paths_by_role[file_role] for file_role in ("corpus", "queries", "qrels"))
        if not (is_complete or self.document_paths) and 3 <= len(paths) <= MAX_JOINED_TABLES:
            with suppress(UserError):  # an unreadable table is reported if it is opened for a role
                options = self._settings.resolve_table_options("qrels")
                columns_by_path = {path: join_keys.read_column_names(f"{root}/{path}", options) for path in paths}
                paths_by_role |= join_keys.find_joined_tables(columns_by_path)
        return paths_by_role

    def _select_splits(self, root: str, paths_by_role: dict[str, list[str]]) -> dict[str, list[str]]:
        """Return the requested split of each role that has no path of its own. The qrels select their queries."""
        settings = self._settings
        selected_paths: dict[str, list[str]] = {}
        qrels_path = filesystem.get_file_name(settings.get_file_path("qrels") or "")
        for file_role in ("qrels", "queries", "corpus", "top_ranked"):
            paths = paths_by_role[file_role]
            if not paths or settings.get_file_path(file_role):
                continue
            if file_role == "queries":
                qrels_path = selected_paths.get("qrels", [qrels_path])[0]
                if paired_paths := file_patterns.select_queries_for_qrels(paths, qrels_path, settings.subset):
                    selected_paths[file_role] = paired_paths
                    continue
            selected_paths[file_role] = self._select_split(paths, root, file_role)
        return selected_paths

    def _select_split(self, paths: list[str], root: str, file_role: str) -> list[str]:
        paths, fallback_split = file_patterns.select_split_files(
            paths, root, file_role, self._settings, self._default_split
        )
        self.split = fallback_split or self.split
        return paths


def _has_role_word(path: str, file_role: str) -> bool:
    return contains_word(path, FALLBACK_ROLE_PATTERNS[file_role])


def is_text_table_file(path: str) -> bool:
    """Return whether the extension of `path` allows lines of separated fields."""
    extension = get_extension(path)
    return FORMAT_BY_EXTENSION.get(extension, "csv") == "csv" and extension not in UNSUPPORTED_EXTENSIONS


def _may_be_plain_text_table(path: str) -> bool:
    is_markup = is_document_file(path) and get_extension(path) != "txt"
    return is_text_table_file(path) and not (is_table_file(path) or is_markup or is_hidden(path))


def _read_sample_lines(url: str, encoding: Encoding) -> list[str]:
    lines = itertools.islice(read_lines(url, encoding), _SAMPLE_LINE_COUNT)
    return [line for line in lines if line and not line.isspace() and not line.startswith("#")]


def _has_table_lines(url: str, encoding: Encoding) -> bool:
    """Return whether the file starts with a header that has an id column, or with lines of an id, a tab and a text."""
    lines = _read_sample_lines(url, encoding)
    if not lines:
        return False
    return bool(_TABLE_HEADER_PATTERN.fullmatch(lines[0])) or all(map(_TABLE_LINE_PATTERN.fullmatch, lines))


def has_trec_lines(url: str, file_type: trec.FileType, encoding: Encoding) -> bool:
    """Return whether the file's first lines all have the same fields, in a format of `file_type`."""
    field_counts = {len(line.split()) for line in _read_sample_lines(url, encoding)}
    return len(field_counts) == 1 and trec.detect_line_format(url, file_type, encoding) is not None


def _has_qrels_lines(url: str, encoding: Encoding) -> bool:
    return has_trec_lines(url, "qrels", encoding) or _has_table_lines(url, encoding)
