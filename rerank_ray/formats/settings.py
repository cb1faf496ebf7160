"""Recipe settings for input tables and collections."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rerank_ray.formats.text_encoding import Encoding, iter_encoding_errors
from rerank_ray.settings import Section, setting
from rerank_ray.text.languages import SCRIPT_BY_LANGUAGE

MAX_TEXT_CHARACTERS = 1_000_000
MAX_CANDIDATES_PER_QUERY = 10_000


@dataclasses.dataclass(kw_only=True)
class TableOptions(Section):
    columns: dict[str, Any] = setting(
        dict,
        "Maps a role to a column name or a 0-based position; `negatives` may have several. Default: inferred.",
    )
    ignore_columns: list[str] = setting(
        list, "Columns that play no role, by name or by 0-based position.", omit_default=True
    )
    encoding: Encoding = setting(
        "utf-8", "The encoding of text files, such as `cp1251`, or a mapping from file names or globs to encodings."
    )
    separator: str | None = setting(None, "The CSV separator. Default: whichever of `,` tab `;` `|` gives the columns.")
    sheet: str | None = setting(None, "The workbook's sheet. Default: the only one that has the columns.")
    header: bool | None = setting(None, "Whether a sheet or a CSV file has a header. Default: inferred from the file.")

    def list_named_columns(self) -> list[str | int]:
        """Return every name and position in `columns`."""
        return [column for value in self.columns.values() for column in (value if isinstance(value, list) else [value])]

    def iter_validation_errors(self) -> Iterator[str]:
        yield from iter_encoding_errors(self.encoding)
        if self.separator is not None and len(self.separator) != 1:
            yield (
                f'separator must be one character, got {self.separator!r}; write a tab as "\\t", with the double quotes'
            )
        for role_name, value in self.columns.items():
            columns = value if role_name == "negatives" and isinstance(value, list) and value else [value]
            # `isinstance` would accept a bool as a position.
            if not all(isinstance(column, str) or (type(column) is int and column >= 0) for column in columns):
                yield f"columns.{role_name} must be a column name or a position from 0, got {value!r}"


@dataclasses.dataclass(kw_only=True)
class GradedTableOptions(TableOptions):
    labels: dict[Any, Any] = setting(
        dict, "Maps the judgments' labels to whole grades; 0 is irrelevant. `null` drops that label.", omit_default=True
    )

    def iter_validation_errors(self) -> Iterator[str]:
        yield from super().iter_validation_errors()
        for label, grade in self.labels.items():
            if grade is not None and type(grade) is not int:  # `isinstance` would accept a bool
                yield f"labels.{label} must be a whole number or null, got {grade!r}"


@dataclasses.dataclass(kw_only=True)
class CollectionFileSettings(GradedTableOptions):
    SHORTHAND = "path"

    path: str | None = setting(None, "A file, a directory or a glob. Default: found in the collection's `path`.")
    encoding: Encoding = setting("", "This file's encoding. Default: the collection's.")

    def iter_validation_errors(self) -> Iterator[str]:
        # The empty default is not an encoding that the base class could look up.
        yield from GradedTableOptions.iter_validation_errors(
            dataclasses.replace(self, encoding=self.encoding or "utf-8")
        )


@dataclasses.dataclass(kw_only=True)
class CollectionSettings(GradedTableOptions):
    SHORTHAND = "path"

    path: str | None = setting(None, "A directory, a file, or an earlier stage's output such as `held_out/faq`.")
    dataset: str | None = setting(None, "A Hub dataset, instead of `path`.")
    revision: str | None = setting(None, "The Hub dataset's revision.")
    subset: str | None = setting(None, "The language prefix of a multilingual set, such as `ru`.")
    split: str | None = setting(None, "Default: `test` to evaluate and `train` to distil, or else the only one.")
    corpus: CollectionFileSettings | None = setting(None, "The documents: their path, or keys for reading them.")
    queries: CollectionFileSettings | None = setting(None, "The queries: their path, or keys for reading them.")
    qrels: CollectionFileSettings | None = setting(None, "The judgments: a table or a TREC file.")
    run: CollectionFileSettings | None = setting(None, "The candidates: a table, or a TREC or MS MARCO run file.")
    language: str | None = setting(
        None, "For BM25's stemmer. Default: inferred from the texts.", choices=SCRIPT_BY_LANGUAGE
    )
    max_queries: int | None = setting(None, "Use only the first `max_queries` queries.", low=1)
    max_documents: int | None = setting(
        None, "Use only the first `max_documents` documents, and those that the queries refer to.", low=1
    )
    passage_tokens: int = setting(
        200, "For a directory of documents: the maximum tokens per passage, without its title.", low=16
    )
    tokenizer: str | None = setting(
        None, "The model whose tokenizer counts them. Default: the teacher, else the recipe's first."
    )
    query_order: str = setting(
        "file", "The order for `max_queries`. PIRB orders MaupQA by MD5.", choices=("file", "md5")
    )
    ignore_identical_ids: bool = setting(False, "Remove a query's own id from its hits.")

    def iter_validation_errors(self) -> Iterator[str]:
        yield from super().iter_validation_errors()
        if self.path and self.dataset:
            yield "set either path or dataset, not both"
        if not (self.path or self.dataset or self.get_file_path("corpus")):
            yield "path is required (or dataset, or corpus and queries)"
        if self.run and not self.run.path:
            yield "run.path is required"
        for file_role in ("corpus", "run"):
            if (file_settings := getattr(self, file_role)) and file_settings.labels:
                yield f"{file_role} has no labels; set `labels` under qrels"

    def get_file_path(self, file_role: str) -> str | None:
        """Return the path that the recipe gives for `file_role`, such as "qrels"."""
        file_settings = getattr(self, file_role, None)
        return file_settings.path if file_settings else None

    def get_file_options(self, file_role: str) -> dict[str, Any]:
        """Return the keys other than `path` that the recipe sets under `file_role`."""
        default_values = vars(CollectionFileSettings())
        values = vars(getattr(self, file_role, None) or CollectionFileSettings())
        return {key: value for key, value in values.items() if key != "path" and value != default_values[key]}

    def resolve_table_options(self, file_role: str) -> GradedTableOptions:
        """Return the collection's options, overridden by those of `file_role`. Only the corpus inherits `columns`."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(GradedTableOptions)}
        if file_role != "corpus":
            options["columns"] = {}
        return GradedTableOptions(**options | self.get_file_options(file_role))
