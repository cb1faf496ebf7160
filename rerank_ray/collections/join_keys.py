"""Recognition of a set's tables by the id columns that they share, as in an export from a database."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from rerank_ray.collections.file_patterns import FALLBACK_ROLE_PATTERNS, contains_word
from rerank_ray.collections.layout import ROLES_BY_TABLE_KIND
from rerank_ray.formats import json_reader
from rerank_ray.formats.column_mapping import QUERY, Role, match_columns
from rerank_ray.formats.file_discovery import FORMAT_BY_EXTENSION, get_extension
from rerank_ray.formats.line_reader import read_first_lines
from rerank_ray.formats.schema_detection import MissingColumnError, open_table
from rerank_ray.formats.settings import TableOptions

# A plain `id` is not a join key, since every table may number its own rows with one.
_KEY_PATTERN = re.compile(r"(?i)(\w+?)[ _-]?(?:u?id|no|key)")


def read_column_names(url: str, options: TableOptions) -> tuple[str, ...]:
    """Return the names in the header of `url`, or the cells of its first row if it has no header."""
    if FORMAT_BY_EXTENSION.get(get_extension(url)) == "jsonl":
        # Every record has the keys, so a corpus need not be scanned for rare fields.
        records = json_reader.parse_lines(read_first_lines(url, options.encoding, max_line_count=10))
        return next((tuple(record) for _, record in records if isinstance(record, dict)), ())
    try:
        table, _ = open_table(url, {"any": Role(())}, options)
    except MissingColumnError as error:
        table = error.table
    return table.column_names


def find_join_key(column_names: Collection[str], qrels_column_names: Collection[str]) -> str | None:
    """Return the only id column that a table shares with the qrels, or None."""
    keys = [name for name in column_names if name in qrels_column_names and _KEY_PATTERN.fullmatch(name)]
    return keys[0] if len(keys) == 1 else None


def get_entity_name(key: str) -> str:
    """Return `product` for the key `product_id`."""
    return _KEY_PATTERN.sub(r"\1", key, count=1)


def find_joined_tables(columns_by_path: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the paths of the corpus, queries and qrels, or {} unless the keys join the tables in exactly one way.

    The qrels have two keys. The corpus has only one of them, and the queries have only the other.
    """
    keys = {name for column_names in columns_by_path.values() for name in column_names if _KEY_PATTERN.fullmatch(name)}
    paths_by_key = {key: {path for path, names in columns_by_path.items() if key in names} for key in keys}
    query_paths = {path for path, names in columns_by_path.items() if _describes_queries(path, names)}

    joins = []
    for query_key, document_key in itertools.permutations(keys, 2):
        paths_by_role = {
            "corpus": paths_by_key[document_key] - paths_by_key[query_key] - query_paths,
            "queries": (paths_by_key[query_key] - paths_by_key[document_key]) & query_paths,
            "qrels": paths_by_key[query_key] & paths_by_key[document_key],
        }
        if all(paths_by_role.values()):
            joins.append({file_role: sorted(paths) for file_role, paths in paths_by_role.items()})
    return joins[0] if len(joins) == 1 else {}


def _describes_queries(path: str, column_names: Sequence[str]) -> bool:
    roles = {"text": QUERY, "id": ROLES_BY_TABLE_KIND["qrels"]["query"]}
    return contains_word(path, FALLBACK_ROLE_PATTERNS["queries"]) or bool(match_columns(roles, column_names))
