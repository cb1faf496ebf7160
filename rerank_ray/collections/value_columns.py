"""Selection of the column that has the grades of a qrels table, or the order of a run table."""

from collections.abc import Mapping

from rerank_ray.collections.layout import ROLES_BY_TABLE_KIND
from rerank_ray.errors import UserError
from rerank_ray.formats.column_mapping import match_columns
from rerank_ray.formats.column_names import has_name_word
from rerank_ray.formats.column_profile import ColumnProfile, profile_columns
from rerank_ray.formats.column_resolver import format_readings
from rerank_ray.formats.layouts import LABEL_WORDS
from rerank_ray.formats.settings import CollectionSettings
from rerank_ray.formats.tables import TableSource
from rerank_ray.formats.value_conversion import normalize_word

_VALUE_ROLES = {"qrels": ("score",), "run": ("score", "rank")}
_ROW_NUMBER_NAMES = ("", "id", "index", "unnamed:0")


def resolve_value_column(
    table: TableSource, file_role: str, column_by_role: dict[str, str], settings: CollectionSettings
) -> dict[str, str]:
    """Return `column_by_role` with the role for the values settled. Raise UserError if it has several readings.

    A table has no such role only if none of its other columns could play it.
    """
    options = settings.resolve_table_options(file_role)
    value_roles = _VALUE_ROLES[file_role]
    if explicit_roles := [name for name in value_roles if name in options.columns]:
        return {
            name: column for name, column in column_by_role.items() if name in explicit_roles or name not in value_roles
        }
    id_columns = {name: column for name, column in column_by_role.items() if name not in value_roles}
    ignored_names = {*_ROW_NUMBER_NAMES, *(normalize_word(str(column)) for column in options.ignore_columns)}
    other_columns = [
        column
        for column in table.column_names
        if column not in id_columns.values() and normalize_word(column) not in ignored_names
    ]
    if id_columns != column_by_role and (file_role == "run" or len(other_columns) == 1):
        return column_by_role
    if not other_columns:
        return id_columns

    profiles = profile_columns(table)
    candidates = [
        column
        for column in other_columns
        if profiles[column].numbers or (file_role == "qrels" and profiles[column].is_categorical)
    ]
    named_columns = _find_named_grades(candidates, profiles) if file_role == "qrels" else []
    if len(named_columns) == 1:
        return id_columns | {"score": named_columns[0]}
    if not candidates:
        return column_by_role

    references = [column if table.has_names else int(column) for column in named_columns or candidates]
    readings: list[dict[str, object]] = [
        {"columns": options.columns | {role_name: reference}} for reference in references for role_name in value_roles
    ]
    if not named_columns:
        readings.append({"ignore_columns": [*options.ignore_columns, *references]})
    path = settings.get_file_path(file_role)
    file_settings = ({"path": path} if path else {}) | settings.get_file_options(file_role)
    description = "grade" if file_role == "qrels" else "score or rank"
    problem = f"{table.url}: the {description} may be in {' or '.join(map(repr, references))}"
    raise UserError(format_readings(problem, [{file_role: file_settings | reading} for reading in readings]))


def _find_named_grades(columns: list[str], profiles: Mapping[str, ColumnProfile]) -> list[str]:
    """Return the columns that are named as grades, preferring whole values, and then whole names."""
    named_columns = [column for column in columns if has_name_word(column, LABEL_WORDS)]
    # A continuous score beside a grade is a retriever's.
    named_columns = [column for column in named_columns if not profiles[column].is_continuous] or named_columns
    roles = {"score": ROLES_BY_TABLE_KIND["qrels"]["score"]}
    return [column for column in named_columns if match_columns(roles, [column])] or named_columns
