"""Matching of a table's columns to roles such as query, passage and label."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

from rerank_ray.errors import UserError
from rerank_ray.formats.value_conversion import NUMBER_PATTERN, Shape, normalize_word
from rerank_ray.settings import format_suggestion

# What a role's values look like, for `column_resolver`. A role without one is matched by name alone.
Content = Literal["query", "passage", "answer", "label", "positives", "negatives", "passages", "labels", "numbers"]


@dataclasses.dataclass(frozen=True)
class Role:
    """The purpose of a column, and how to recognize it."""

    aliases: tuple[str, ...]  # column names, most likely first
    required: bool = True
    shape: Shape = "scalar"
    value_pattern: str | None = None  # a first row that matches this regex is data, not a header
    content: Content | None = None

    def as_optional(self) -> Role:
        return dataclasses.replace(self, required=False)


def make_role(
    aliases: str,
    *,
    required: bool = True,
    shape: Shape = "scalar",
    value_pattern: str | None = None,
    content: Content | None = None,
) -> Role:
    """Return a role for the space-separated column names in `aliases`."""
    return Role(tuple(aliases.split()), required, shape, value_pattern, content)


LABEL_PATTERN = rf"{NUMBER_PATTERN}|entailment|not.entailment|neutral|contradiction|true|false|yes|no|да|нет|tak|nie"
_ENGLISH_CONTEXT_ALIASES = "passage context document doc paragraph positive pos text"
_OTHER_CONTEXT_ALIASES = "контекст документ текст tekst"

QUERY = make_role(
    "query question question_text premise sentence1 text1 sentence_a anchor q user_input search_term "
    "вопрос запрос pytanie zapytanie 问题 查询",
    content="query",
)
CONTEXT = make_role(f"{_ENGLISH_CONTEXT_ALIASES} {_OTHER_CONTEXT_ALIASES}", content="passage")
ANSWER = make_role(
    "answer answers.text answer_text answers response a ответ odpowiedź 答案", shape="verbatim_list", content="answer"
)
PASSAGE = make_role(
    f"{_ENGLISH_CONTEXT_ALIASES} hypothesis sentence2 text2 sentence_b {_OTHER_CONTEXT_ALIASES} "
    "answer response ответ odpowiedź 答案",
    content="passage",
)
LABEL = make_role(
    "label gold_label labels score target class relevance relevant rating grade similarity_score "
    "метка оценка etykieta 标签",
    value_pattern=LABEL_PATTERN,
    content="label",
)


def add_negatives(assigned: Mapping[str, str], columns: list[str]) -> dict[str, str]:
    """Return `assigned` with one more role for each of `columns`."""
    extended = dict(assigned)
    for column in columns:
        count = sum(role_name.split()[0] == "negatives" for role_name in extended)
        extended[f"negatives {count + 1}" if count else "negatives"] = column
    return extended


def describe_columns(column_by_role: Mapping[str, str], unused_columns: Sequence[str]) -> tuple[str, str]:
    """Return the column of each role, and the unused columns, as text."""
    roles = ", ".join(f"{role_name.split()[0]} = {column!r}" for role_name, column in column_by_role.items())
    return roles or "none", ", ".join(map(repr, unused_columns)) or "none"


def format_columns(table_name: str, column_by_role: Mapping[str, str], unused_columns: Sequence[str]) -> str:
    roles, unused = describe_columns(column_by_role, unused_columns)
    return f"Columns of {table_name}: {roles}. Unused: {unused}."


def apply_column_overrides(roles: Mapping[str, Role], overrides: Mapping[str, str | int]) -> dict[str, Role]:
    """Return `roles` with the column names or positions in `overrides` in place of the default aliases."""
    for role_name in overrides:
        if role_name not in roles:
            raise UserError(f"columns has no role '{role_name}'; {format_suggestion(role_name, roles)}")

    reserved_names = {normalize_word(str(column)) for column in overrides.values()}
    updated_roles = {}
    for role_name, role in roles.items():
        if role_name in overrides:
            updated_roles[role_name] = dataclasses.replace(role, aliases=(str(overrides[role_name]),), required=True)
        else:
            free_aliases = tuple(alias for alias in role.aliases if normalize_word(alias) not in reserved_names)
            updated_roles[role_name] = dataclasses.replace(role, aliases=free_aliases or role.aliases)
    return updated_roles


def match_columns(roles: Mapping[str, Role], column_names: Sequence[str]) -> dict[str, str]:
    """Return the column of each role that has one. Case, spaces, underscores and dashes are ignored."""
    columns_by_normalized_name: dict[str, list[str]] = {}
    for column in column_names:
        columns_by_normalized_name.setdefault(normalize_word(column), []).append(column)

    column_by_role: dict[str, str] = {}
    for role_name, role in roles.items():
        for alias in role.aliases:
            normalized_matches = columns_by_normalized_name.get(normalize_word(alias), [])
            exact_matches = [column for column in normalized_matches if column == alias]
            matches = exact_matches or normalized_matches
            if len(matches) > 1:
                raise UserError(f"{len(matches)} columns are named '{alias}'; rename all but one")
            # A role with a single alias has no alternative, so it may share its column with another role.
            if matches and (len(role.aliases) == 1 or matches[0] not in column_by_role.values()):
                column_by_role[role_name] = matches[0]
                break
    return column_by_role
