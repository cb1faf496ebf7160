"""Resolution of a table's columns to roles. Every column is used or reported, and an ambiguity is an error."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, Self

from rerank_ray.errors import UserError
from rerank_ray.formats.column_mapping import Content, Role, add_negatives, apply_column_overrides, match_columns
from rerank_ray.formats.column_names import is_inverse_name
from rerank_ray.formats.column_profile import ColumnProfile, profile_columns
from rerank_ray.formats.role_assignment import Evidence, RoleAssigner
from rerank_ray.formats.schema_detection import MissingColumnError, make_missing_column_error, open_table
from rerank_ray.formats.settings import TableOptions
from rerank_ray.formats.tables import CELL_FORMATS, TableSource
from rerank_ray.formats.value_conversion import normalize_word
from rerank_ray.formats.yaml_format import format_yaml_value
from rerank_ray.settings import REQUIRED

MAX_READINGS = 8
_SUSPECT_DESCRIPTIONS = {"label": "a label", "labels": "labels", "negatives": "negatives", "passage": "a passage"}
_ROLE_BY_SYNONYM = {"context": "passage", "candidates": "passages"}


@dataclasses.dataclass(frozen=True)
class ResolvedTable:
    """One reading of a table."""

    table: TableSource
    form_index: int
    roles: dict[str, Role]  # those of the form, and of further negatives
    column_by_role: dict[str, str]
    unused_columns: list[str]
    ignored_columns: list[str]  # the unused columns that must be in `ignore_columns` for this reading
    evidence: Evidence
    profiles: Mapping[str, ColumnProfile]

    def get_settings(self) -> dict[str, object]:
        """Return the settings that select this reading."""
        columns_by_role: dict[str, list[str | int]] = {}
        for role_name, column in self.column_by_role.items():
            if not role_name.startswith("where "):
                columns_by_role.setdefault(role_name.split()[0], []).append(self._get_reference(column))
        settings: dict[str, object] = {
            "columns": {name: columns if len(columns) > 1 else columns[0] for name, columns in columns_by_role.items()}
        }
        if self.ignored_columns:
            settings["ignore_columns"] = list(map(self._get_reference, self.ignored_columns))
        if label_map := self.get_inverse_label_map():
            settings["labels"] = label_map
        return settings

    @property
    def label_column(self) -> str | None:
        return self.column_by_role.get("label") or self.column_by_role.get("labels")

    def get_inverse_label_map(self) -> dict[int, int]:
        """If the labels are ranks or flag the negatives, return a map in which only the lowest one is positive."""
        column = self.label_column
        if column is None or not is_inverse_name(column) or self.profiles[column].is_continuous:
            return {}
        labels = sorted(map(int, self.profiles[column].numbers))
        return {label: int(label == labels[0]) for label in labels} if len(labels) > 1 else {}

    def _get_reference(self, column: str) -> str | int:
        return column if self.table.has_names else int(column)


class AmbiguousColumnsError(UserError):
    """A table has several readings. The message has the recipe settings for each."""

    problem: str
    readings: list[ResolvedTable]

    @classmethod
    def from_readings(cls, problem: str, readings: list[ResolvedTable]) -> Self:
        error = cls(format_readings(problem, [reading.get_settings() for reading in readings]))
        error.problem = problem
        error.readings = readings
        return error


class _Match(NamedTuple):
    form_index: int
    column_by_role: dict[str, str]
    evidence: Evidence
    suspects: dict[str, Content]


class ColumnResolver:
    """Matches tables to one of `forms`, each of which is an acceptable set of roles with a `query`.

    With `check_unused`, an unused column that looks like a label or like negatives is an error.
    """

    def __init__(self, forms: Sequence[Mapping[str, Role]], options: TableOptions, check_unused: bool = True) -> None:
        columns = {_ROLE_BY_SYNONYM.get(role_name, role_name): column for role_name, column in options.columns.items()}
        options = dataclasses.replace(options, columns=columns)
        self._forms = {index: form for index, form in enumerate(forms) if options.columns.keys() <= form.keys()}
        self._options = options
        self._check_unused = check_unused
        self._first_overrides = {
            role_name: column[0] if isinstance(column, list) else column
            for role_name, column in options.columns.items()
        }
        if not self._forms:
            closest_form = max(forms, key=lambda form: len(options.columns.keys() & form.keys()))
            apply_column_overrides(closest_form, self._first_overrides)  # raises UserError for the unknown role
        self._resolved_by_columns: dict[tuple[str, ...], ResolvedTable] = {}

    def resolve(self, url: str) -> ResolvedTable:
        """Return the only reading of the table at `url`. Tables with the same header get the same reading.

        Raise AmbiguousColumnsError if it has several, and MissingColumnError if it has none.
        """
        table = self._open_table(url)
        if table.format == "empty":
            return ResolvedTable(table, next(iter(self._forms)), {}, {}, [], [], Evidence.NAME, {})
        if table.column_names not in self._resolved_by_columns or not table.has_names:
            self._resolved_by_columns[table.column_names] = self._resolve_table(table)
        return dataclasses.replace(self._resolved_by_columns[table.column_names], table=table)

    def _open_table(self, url: str) -> TableSource:
        forms = [apply_column_overrides(form, self._first_overrides) for form in self._forms.values()]
        filter_roles = {name: role.aliases[0] for name, role in forms[0].items() if name.startswith("where ")}
        options = dataclasses.replace(self._options, columns=self._options.columns | filter_roles)
        # The roles serve only to find a header. The query's name is enough for that, below a title too.
        for roles in (*forms, {"query": forms[0]["query"]}):
            try:
                return open_table(url, roles, options)[0]
            except MissingColumnError as error:
                table = error.table
                if table.format not in CELL_FORMATS:
                    break
        return table

    def _resolve_table(self, table: TableSource) -> ResolvedTable:
        ignored_names = set(map(normalize_word, map(str, self._options.ignore_columns)))
        ignored = [column for column in table.column_names if normalize_word(column) in ignored_names]
        fixed = self._find_overridden_columns(table)
        profiles = {
            column: profile
            for column, profile in profile_columns(table).items()
            if column in fixed.values() or not {column, column.partition(".")[0]} & set(ignored)
        }
        assigner = RoleAssigner(profiles, table.has_names)

        def make_reading(match: _Match) -> ResolvedTable:
            form = self._forms[match.form_index]
            _check_distinct_names(table, match.column_by_role.values())
            role_names = sorted(match.column_by_role, key=lambda name: _get_role_index(form, name))
            return ResolvedTable(
                table=table,
                form_index=match.form_index,
                roles={name: form.get(name) or form["negatives"] for name in (*form, *role_names)},
                column_by_role={name: match.column_by_role[name] for name in role_names},
                unused_columns=assigner.get_unused_columns(match.column_by_role) + ignored,
                ignored_columns=[*ignored, *match.suspects],
                evidence=match.evidence,
                profiles=profiles,
            )

        matches_by_form = [matches for index in self._forms if (matches := self._match_form(index, assigner, fixed))]
        if not matches_by_form:
            raise self._make_missing_column_error(table, assigner, fixed)
        matches_by_form.sort(key=lambda matches: matches[0].evidence)
        best_matches = matches_by_form[0]
        if len(best_matches) == 1 and not best_matches[0].suspects and best_matches[0].evidence < Evidence.GUESS:
            return make_reading(best_matches[0])

        suspects = {column: content for match in best_matches for column, content in match.suspects.items()}
        other_matches = _find_other_form(matches_by_form[1:], best_matches, suspects.keys())
        if suspects and len(other_matches) == 1:
            (match,) = other_matches
            if match.evidence < Evidence.WEAK and not match.suspects:
                return make_reading(match)
        for match in best_matches:
            if "negatives" in match.column_by_role and match.suspects:
                column_by_role = add_negatives(match.column_by_role, list(match.suspects))
                other_matches.append(match._replace(column_by_role=column_by_role, suspects={}))
        raise AmbiguousColumnsError.from_readings(
            f"{table.url}: {_describe_ambiguity(best_matches, suspects)}",
            [make_reading(match) for match in (*other_matches, *best_matches)],
        )

    def _find_overridden_columns(self, table: TableSource) -> dict[str, str]:
        fixed: dict[str, str] = {}
        for role_name, value in self._options.columns.items():
            names = value if isinstance(value, list) else [value]
            columns = [_find_column(table, role_name, str(name)) for name in names]
            fixed = add_negatives(fixed, columns) if role_name == "negatives" else fixed | {role_name: columns[0]}
        for role_name, role in next(iter(self._forms.values())).items():
            if role_name.startswith("where "):
                fixed[role_name] = _find_column(table, role_name, role.aliases[0])
        return fixed

    def _match_form(self, form_index: int, assigner: RoleAssigner, fixed: Mapping[str, str]) -> list[_Match]:
        form = self._forms[form_index]
        return [
            _Match(form_index, columns, evidence, assigner.find_suspects(form, columns) if self._check_unused else {})
            for columns, evidence in itertools.islice(assigner.iter_assignments(form, fixed), MAX_READINGS)
        ]

    def _make_missing_column_error(
        self, table: TableSource, assigner: RoleAssigner, fixed: Mapping[str, str]
    ) -> MissingColumnError:
        """Name the first role that cannot be added, in the form that needs the fewest columns."""
        forms = [{name: role for name, role in form.items() if role.required} for form in self._forms.values()]
        form = min(forms, key=len)
        partial_form = {}
        for role_name, role in form.items():
            partial_form[role_name] = role
            if not any(assigner.iter_assignments(partial_form, fixed)):
                break
        rejected_column = match_columns({role_name: role}, table.column_names).get(role_name)
        reason = f" (the values of {rejected_column!r} do not suit that role)" if rejected_column else ""
        return make_missing_column_error(table, role_name, f"for {role_name}{reason}")


def format_readings(problem: str, settings_by_reading: Sequence[Mapping[str, object]]) -> str:
    """Return an error message that has the recipe lines of each reading."""
    has_choice = len(settings_by_reading) > 1
    lines = [f"{problem}. Put {'one of these readings' if has_choice else 'this'} in the recipe:"]
    for number, settings in enumerate(settings_by_reading, 1):
        if has_choice:
            lines.append(f"  # reading {number}")
        for key, value in settings.items():
            is_incomplete = isinstance(value, dict) and REQUIRED in value.values()
            comment = f"  # replace each {REQUIRED} with a number from 0 (irrelevant) to 1" if is_incomplete else ""
            lines.append(f"  {key}: {format_yaml_value(value)}{comment}")
    return "\n".join(lines)


def _find_other_form(
    matches_by_form: list[list[_Match]], best_matches: list[_Match], suspect_columns: Set[str]
) -> list[_Match]:
    """Return the matches of the first form that uses a suspect column, or all columns that compete for a role."""
    competing_columns = {column for match in best_matches for column in match.column_by_role.values()}
    for matches in matches_by_form:
        other_matches = []
        for match in matches:
            used_columns = set(match.column_by_role.values())
            if any(used_columns == set(best.column_by_role.values()) for best in best_matches):
                continue
            if suspect_columns & used_columns or (len(best_matches) > 1 and competing_columns <= used_columns):
                other_matches.append(match)
        if other_matches:
            return other_matches
    return []


def _describe_ambiguity(matches: list[_Match], suspects: Mapping[str, Content]) -> str:
    for role_name in matches[0].column_by_role:
        columns = dict.fromkeys(match.column_by_role.get(role_name) for match in matches)
        if len(columns) > 1:
            return f"the columns {', '.join(map(repr, columns))} could each be the {role_name}"
    if not suspects:
        return "the names of its columns do not establish their roles"
    return "; ".join(
        f"the unused column {column!r} looks like {_SUSPECT_DESCRIPTIONS[content]}"
        for column, content in suspects.items()
    )


def _check_distinct_names(table: TableSource, columns: Iterable[str]) -> None:
    for column in columns:
        if (count := table.column_names.count(column)) > 1:
            raise UserError(
                f"{table.url}, line {table.header_line}: {count} columns are named {column!r}. Rename all but one or, "
                "if that line is not a header, give positions from 0 in `columns`."
            )


def _find_column(table: TableSource, role_name: str, name: str) -> str:
    if column_by_role := match_columns({role_name: Role((name,))}, table.column_names):
        return column_by_role[role_name]
    raise make_missing_column_error(table, role_name, repr(name))


def _get_role_index(form: Mapping[str, Role], role_name: str) -> int:
    return list(form).index(role_name if role_name in form else "negatives")
