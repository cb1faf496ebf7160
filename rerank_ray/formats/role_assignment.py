"""The ways to assign a table's columns to the roles of one form, judged by column names and sampled values."""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rerank_ray.formats import layouts
from rerank_ray.formats.column_mapping import ANSWER, CONTEXT, LABEL, PASSAGE, QUERY, Content, Role, add_negatives
from rerank_ray.formats.column_names import (
    find_named_columns,
    has_name_word,
    is_inverse_name,
    is_metadata_name,
    is_negatives_name,
    is_title_name,
)
from rerank_ray.formats.column_profile import ColumnProfile

MAX_TITLE_CHARACTERS = 60
MAX_SIMILAR_LENGTH_RATIO = 1.6
MIN_CONTEXT_LENGTH_RATIO = 3  # to the answer
# The most constrained roles come first, so that they claim their columns first.
_ASSIGNMENT_ORDER = (
    None,
    "negatives",
    "query",
    "passages",
    "numbers",
    "answer",
    "passage",
    "positives",
    "labels",
    "label",
)
_QUERY_OR_ANSWER_ROLE = Role(QUERY.aliases + ANSWER.aliases)
_ANY_PAIR_ROLE = Role(QUERY.aliases + PASSAGE.aliases + LABEL.aliases)


class Evidence(enum.IntEnum):
    """Why a column matches a role, from the most reliable to the least."""

    NAME = 0  # it is set in `columns`, or its name is an alias
    NAME_WORD = 1  # a word of its name is an alias, as in `query_text`
    VALUES = 2
    WEAK = 3  # acceptable only if no other form matches
    GUESS = 4  # requires the user's confirmation


class Assignment(NamedTuple):
    column_by_role: dict[str, str]  # further columns of negatives have the roles `negatives 2`, `negatives 3`, ...
    evidence: Evidence  # the least reliable among the roles


type _Matches = tuple[list[str], Evidence]


class RoleAssigner:
    """Assigns the columns in `profiles`. `has_names` is false if the column names are positions."""

    def __init__(self, profiles: Mapping[str, ColumnProfile], has_names: bool) -> None:
        self._profiles = profiles
        self._has_names = has_names

    def iter_assignments(self, form: Mapping[str, Role], fixed: Mapping[str, str]) -> Iterator[Assignment]:
        """Yield each extension of `fixed` that has every required role. More than one means an ambiguity."""
        role_names = sorted(form, key=lambda role_name: _ASSIGNMENT_ORDER.index(form[role_name].content))
        for assignment in self._extend(form, role_names, Assignment(dict(fixed), Evidence.NAME)):
            yield from self._add_unnamed_negatives(form, assignment)

    def get_unused_columns(self, column_by_role: Mapping[str, str]) -> list[str]:
        """Return the columns that play no role, without the fields or the parent of those that do."""
        used = set(column_by_role.values())
        return [
            column
            for column in self._profiles
            if (column.strip() or self._profiles[column].values) and column not in used and not self._get_parent(column)
            if not any(self._get_parent(used_column) == column for used_column in used)
        ]

    def find_suspects(self, form: Mapping[str, Role], column_by_role: Mapping[str, str]) -> dict[str, Content]:
        """Return the unused columns that would change the labels if they played the role that they resemble."""
        contents = {form[role_name].content for role_name in column_by_role if role_name in form}
        if "passages" in contents:
            if "labels" in contents or "right" in column_by_role:
                return {}
            columns, evidence = self._match_list_labels(Role(()), column_by_role)
            return dict.fromkeys(columns if evidence < Evidence.GUESS else [], "labels")

        needs_label = not contents & {"label", "negatives"}
        suspects: dict[str, Content] = {}
        for column in self._get_unused_columns_and_fields(column_by_role):
            if self._get_parent(column) in suspects:
                continue
            if self._resembles_negatives(column, column_by_role):
                suspects[column] = "negatives"
            elif needs_label and self._resembles_label_list(column):
                suspects[column] = "labels"
            elif needs_label and self._resembles_label(column, column_by_role["query"]):
                suspects[column] = "label"
            elif (
                needs_label and "passage" not in contents and self._resembles_context(column, column_by_role["answer"])
            ):
                suspects[column] = "passage"
        return suspects

    def _get_unused_columns_and_fields(self, column_by_role: Mapping[str, str]) -> list[str]:
        """Return the unused columns, their fields, and the unused fields of an object that wraps the query."""
        unused_columns = self.get_unused_columns(column_by_role)
        parents = {*unused_columns, self._get_parent(column_by_role["query"])} - {""}
        fields = [column for column in self._get_free_columns(column_by_role) if self._get_parent(column) in parents]
        return unused_columns + fields

    def _extend(self, form: Mapping[str, Role], role_names: list[str], partial: Assignment) -> Iterator[Assignment]:
        if not role_names:
            yield partial
            return
        role_name, *other_names = role_names
        role = form[role_name]
        assigned = partial.column_by_role
        if role.content == "negatives":
            assigned = add_negatives(assigned, self._find_named_negatives(assigned))
        if role_name in assigned or role.content == "negatives":
            yield from self._extend(form, other_names, Assignment(assigned, partial.evidence))
            return

        columns, evidence = self._match_role(role, assigned, form)
        if not role.required:
            columns = columns[:1] if evidence == Evidence.NAME else []
            if not columns:
                yield from self._extend(form, other_names, partial)
        for column in self._drop_copies(columns):
            extended = Assignment(assigned | {role_name: column}, max(partial.evidence, evidence))
            yield from self._extend(form, other_names, extended)

    def _match_role(self, role: Role, assigned: Mapping[str, str], form: Mapping[str, Role]) -> _Matches:
        free_columns = self._get_free_columns(assigned)
        match role.content:
            case "query":
                return self._match_query(role, free_columns, form)
            case "passage" | "positives":
                return self._match_passage(role, assigned)
            case "answer":
                return self._match_answer(role, assigned)
            case "label":
                return self._match_label(role, assigned)
            case "passages":
                return self._match_passage_list(role, free_columns)
            case "labels":
                return self._match_list_labels(role, assigned)
            case "numbers":
                numeric = [column for column in free_columns if not self._profiles[column].is_text]
                fields = [column for column in numeric if self._get_parent(column) == assigned.get("passages")]
                return find_named_columns(role, numeric) or find_named_columns(
                    role, fields, by_field=True
                ), Evidence.NAME
        return find_named_columns(role, free_columns)[:1], Evidence.NAME

    def _match_query(self, role: Role, free_columns: list[str], form: Mapping[str, Role]) -> _Matches:
        texts = self._select_texts(free_columns)
        natural_texts = [column for column in texts if not self._profiles[column].is_query_language]
        if matches := self._match_by_name(role, natural_texts):
            columns, evidence = matches
            columns = find_named_columns(QUERY, columns) or columns  # beside a `query`, a `prompt` is an instruction
            is_numbered_pair = len(columns) == 2 and columns[0].replace("1", "2") == columns[1]  # `question1`
            return columns[:1] if is_numbered_pair else columns, evidence
        if named := find_named_columns(role, free_columns):  # queries may be product codes or SQL
            return named, Evidence.NAME

        other_aliases = tuple(alias for other in form.values() if other is not role for alias in other.aliases)
        reserved = find_named_columns(Role((*other_aliases, *PASSAGE.aliases)), texts)
        single_texts = [
            column
            for column in texts
            if not (self._profiles[column].is_list or has_name_word(column, layouts.POSITIVE_WORDS))
        ]
        unreserved = [column for column in single_texts if column not in reserved] or single_texts
        columns = self._prefer_prose(unreserved, 1 if reserved else 2)
        if len(questions := [column for column in columns if self._profiles[column].has_questions]) == 1:
            return questions, Evidence.VALUES
        # Documents have titles too, so a title alone does not show that the table has queries.
        evidence = Evidence.GUESS if any(map(is_title_name, columns)) else Evidence.VALUES
        if len(columns) < 2:
            return columns, evidence

        first, *others = columns
        shortest = min(columns, key=lambda column: self._profiles[column].mean_length)
        # The premise of a labelled pair is often the longer text, unless the shorter one has several rows.
        is_labelled = any(other.content == "label" for other in form.values())
        distinct_counts = {column: len(self._profiles[column].labels) for column in columns}
        can_be_premise = is_labelled and (not self._has_names or 2 * distinct_counts[shortest] > distinct_counts[first])
        if len(others) == 1 and not can_be_premise and not self._have_similar_lengths(first, shortest):
            return [shortest], evidence
        is_first_the_query = not self._has_names or (first == shortest and len(others) == 1)
        return [first] if is_first_the_query else columns, evidence

    def _match_passage(self, role: Role, assigned: Mapping[str, str]) -> _Matches:
        free_columns = self._get_free_columns(assigned)
        texts = [
            column for column in self._select_texts(free_columns) if not self._is_shorter_than_context(column, assigned)
        ]
        if role.shape != "list":
            texts = [
                column for column in texts if not self._profiles[column].is_list or find_named_columns(role, [column])
            ]
        if matches := self._match_by_name(role, texts):
            return matches

        # A column that is named as a passage or an answer belongs to another form.
        answers = [
            column for column in find_named_columns(ANSWER, list(self._profiles)) if self._can_be_answer(column, ANSWER)
        ]
        if answers or find_named_columns(PASSAGE, self._select_texts(free_columns)):
            texts = []
        if columns := self._prefer_prose([column for column in texts if not self._get_parent(column)]):
            # In a triple without a header, the positive precedes the negatives.
            is_ordered = role.content == "positives" and not self._has_names
            return columns[:1] if is_ordered else columns, Evidence.VALUES
        # Without names, the middle one of three columns is the passage.
        columns = (
            find_named_columns(role, free_columns) if self._has_names or len(free_columns) != 2 else free_columns[:1]
        )
        return [column for column in columns if self._can_be_short_passage(column)], Evidence.WEAK

    def _match_answer(self, role: Role, assigned: Mapping[str, str]) -> _Matches:
        named = [
            column
            for column in find_named_columns(role, self._get_free_columns(assigned))
            if self._can_be_answer(column, role) and not self._resembles_label(column, assigned["query"])
        ]
        # An object such as SQuAD's `answers` is preferred in the form of its text field.
        named = [column for column in named if f"{column}.text" not in named]
        return (named, Evidence.NAME) if named or not role.required else self._match_passage(role, assigned)

    def _match_passage_list(self, role: Role, free_columns: list[str]) -> _Matches:
        lists = [column for column in self._select_texts(free_columns) if self._profiles[column].is_list]
        if matches := self._match_by_name(role, lists):
            return matches
        if columns := self._prefer_prose(
            [column for column in lists if self._get_parent(column) not in lists and not is_title_name(column)]
        ):
            return columns, Evidence.VALUES
        return find_named_columns(role, free_columns), Evidence.WEAK  # one passage per row

    def _match_label(self, role: Role, assigned: Mapping[str, str]) -> _Matches:
        profiles = self._profiles
        scalars = [column for column in self._get_free_columns(assigned) if not profiles[column].is_list]
        label_columns = [column for column in scalars if self._resembles_label(column, assigned["query"])]
        candidates = [column for column in label_columns if not is_inverse_name(column)]
        if not (candidates or find_named_columns(role, scalars)):
            return [column for column in label_columns if not profiles[column].is_continuous], Evidence.GUESS
        named = find_named_columns(role, candidates)
        named_in_part = [column for column in candidates if has_name_word(column, layouts.LABEL_WORDS)]
        # A continuous score beside a grade is a retriever's.
        grades = [
            column
            for column in candidates
            if not profiles[column].is_continuous
            or (column in named and not has_name_word(column, layouts.SCORE_WORDS))
        ]
        named_grades = [column for column in named if column in grades] or [
            column for column in named_in_part if column in grades
        ]
        if not (named or named_in_part) and (unusual := find_named_columns(role, scalars)):
            return unusual + grades, Evidence.WEAK  # such as a `class` of topics
        columns = named_grades or (named or named_in_part) + grades or candidates
        if all(len(profiles[column].labels) == 1 for column in columns):  # it may only name the annotation task
            columns += [column for column in grades if column not in columns and profiles[column].has_judgments]

        if not self._has_names or all(self._is_judgment(column, assigned) for column in columns):
            is_evident = True
        else:
            # An FAQ's `rating` or `score` measures popularity as often as relevance.
            is_faq = bool(find_named_columns(ANSWER, [assigned["passage"]]))
            is_evident = bool(named or named_in_part) and all(
                not is_faq or profiles[column].labels <= {0, 1} for column in columns
            )
        if not is_evident:
            return columns, Evidence.WEAK
        return columns, Evidence.NAME if named else Evidence.NAME_WORD if named_in_part else Evidence.VALUES

    def _is_judgment(self, column: str, assigned: Mapping[str, str]) -> bool:
        profile = self._profiles[column]
        if profile.has_judgments:
            return True
        is_category = profile.is_categorical and not (is_metadata_name(column) or is_title_name(column))
        return is_category and profile.varies_within(self._profiles[assigned["query"]])

    def _match_list_labels(self, role: Role, assigned: Mapping[str, str]) -> _Matches:
        passages = assigned["passages"]
        # Labels are in a top-level column, or in a field of the same objects as the passages.
        parents = ("", passages, self._get_parent(passages))
        columns = [column for column in self._get_free_columns(assigned) if self._get_parent(column) in parents]
        if named := find_named_columns(role, columns, by_field=True):
            return named, Evidence.NAME
        if not self._profiles[passages].is_list:
            return [], Evidence.VALUES
        lengths = list(map(len, self._profiles[passages].rows))
        aligned = [
            column
            for column in columns
            if self._profiles[column].is_categorical
            and not self._profiles[column].is_continuous
            and not has_name_word(column.rpartition(".")[2], f"{layouts.METADATA_WORDS} {layouts.TITLE_WORDS}")
            and sum(len(row) == length for row, length in zip(self._profiles[column].rows, lengths, strict=True))
            > len(lengths) / 2
        ]
        if not (grades := [column for column in aligned if not is_inverse_name(column)]):
            return aligned, Evidence.GUESS
        return [column for column in grades if has_name_word(column, layouts.LABEL_WORDS)] or grades, Evidence.VALUES

    def _match_by_name(self, role: Role, columns: list[str]) -> _Matches | None:
        if named := find_named_columns(role, columns):
            return named, Evidence.NAME
        # Aliases such as `a` and `sentence1` are no words of longer names.
        words = " ".join(f"{alias} {alias}s" for alias in role.aliases if alias.isalpha() and len(alias) > 1)
        words += f" {layouts.INFLECTED_WORDS.get(role.content or '', '')}"
        reserved = find_named_columns(
            ANSWER if role.content == "query" else _QUERY_OR_ANSWER_ROLE, list(self._profiles)
        )
        columns = [column for column in columns if (self._get_parent(column) or column) not in reserved]
        outer_columns = [
            column
            for column in columns
            if not (self._get_parent(column) or is_metadata_name(column) or is_title_name(column))
        ]
        for candidate_words in (layouts.POSITIVE_WORDS if role.content == "positives" else "", words):
            if named := [column for column in outer_columns if has_name_word(column, candidate_words)]:
                return named, Evidence.NAME_WORD
        # An annotation tool wraps a record's texts in an object, as in `data.query`.
        named = find_named_columns(role, columns, by_field=True)
        return (named, Evidence.VALUES) if named else None

    def _find_named_negatives(self, assigned: Mapping[str, str]) -> list[str]:
        fields = [column for column in self._get_free_columns(assigned) if self._get_parent(column)]
        fields = [column for column in fields if is_negatives_name(column.rpartition(".")[2])]
        columns = list(filter(self._is_named_negatives, self.get_unused_columns(assigned) + fields))
        # Scores follow the negatives' numbers, whereas sorted names have 10 before 2.
        return sorted(columns, key=lambda column: [int(number) for number in re.findall(r"\d+", column)])

    def _add_unnamed_negatives(self, form: Mapping[str, Role], assignment: Assignment) -> Iterator[Assignment]:
        """Yield `assignment`, with the remaining texts as negatives if it needs some. Yield nothing if it has none."""
        assigned = assignment.column_by_role
        if "negatives" not in form or "negatives" in assigned:
            yield assignment
            return
        columns = [
            column
            for column in self.get_unused_columns(assigned)
            if self._profiles[column].is_prose
            and not (is_metadata_name(column) or is_title_name(column) or find_named_columns(QUERY, [column]))
        ]
        is_triple = not self._has_names and all(
            self._have_similar_lengths(column, assigned["positives"]) for column in columns
        )
        if columns:
            evidence = max(assignment.evidence, Evidence.VALUES if is_triple else Evidence.GUESS)
            yield Assignment(add_negatives(assigned, columns), evidence)

    def _resembles_label(self, column: str, query_column: str) -> bool:
        profile = self._profiles[column]
        if profile.is_list or not profile.values:
            return False
        if profile.has_judgments:
            return True
        if has_name_word(column, layouts.LABEL_WORDS) and not has_name_word(column, layouts.RANK_WORDS):
            if not self._get_parent(column):
                return bool(profile.numbers) or profile.is_categorical
            # `relevance.user_id` is metadata, and `answers.label` is an entity's name.
            has_classes = profile.is_categorical and 1 < len(profile.labels) <= len(profile.values) / 2
            return (bool(profile.numbers) or has_classes) and not is_metadata_name(column.rpartition(".")[2])
        if has_name_word(column, layouts.ID_WORDS) or find_named_columns(CONTEXT, [column]):
            return False

        # An FAQ has one row per question, so its metadata does not vary within a query.
        varies_within_query = profile.varies_within(self._profiles[query_column])
        if has_name_word(column, f"{layouts.RANK_WORDS} {layouts.DISTANCE_WORDS}") or profile.is_checkbox:
            return varies_within_query
        if is_metadata_name(column) or is_title_name(column):
            return varies_within_query and profile.is_categorical and profile.is_repetitive and len(profile.labels) <= 4
        if find_named_columns(ANSWER, [column]):  # the answer to a yes/no question
            return varies_within_query and profile.has_grades
        if profile.has_grades or (not self._has_names and profile.labels <= {0, 1}):
            return True
        if profile.numbers:  # percentages or logits
            return varies_within_query and self._has_names and all(abs(number) <= 100 for number in profile.numbers)
        has_repeats = profile.is_repetitive if profile.is_prose else len(profile.labels) < len(profile.values)
        return varies_within_query and profile.is_categorical and has_repeats

    def _resembles_negatives(self, column: str, assigned: Mapping[str, str]) -> bool:
        profile = self._profiles[column]
        if self._is_named_negatives(column):
            return bool(profile.values)
        if profile.is_list and has_name_word(column, layouts.NEGATIVE_WORDS):  # their ids
            return "negatives" not in assigned
        if not profile.is_prose or is_metadata_name(column) or find_named_columns(ANSWER, [column]):
            return False
        if not self._has_names:
            return True
        passages = self._profiles[assigned.get("passage") or assigned.get("positives") or assigned["answer"]]
        if profile.is_list:
            return profile.mean_length > passages.mean_length / 3
        # Negatives are usually other rows' passages.
        passage_texts = set(passages.values)
        other_rows = [row for row, passage in zip(profile.rows, passages.rows, strict=True) if row and row != passage]
        return sum(row[0] in passage_texts for row in other_rows) > len(profile.rows) / 5

    def _is_named_negatives(self, column: str) -> bool:
        profile = self._profiles[column]
        if not has_name_word(column, layouts.NEGATIVE_WORDS):
            return False
        return profile.is_text or (not profile.values and profile.is_readable and is_negatives_name(column))

    def _resembles_label_list(self, column: str) -> bool:
        """Return whether the column has a label for each of several passages or annotators."""
        profile = self._profiles[column]
        is_named = has_name_word(column, layouts.LABEL_WORDS) and bool(profile.numbers)
        return profile.is_list and (is_named or profile.has_judgments or profile.labels == {0, 1})

    def _resembles_context(self, column: str, answer_column: str) -> bool:
        """Return whether the column has passages, beside which `answer_column` has only short answers."""
        profile = self._profiles[column]
        min_length = max(MAX_TITLE_CHARACTERS, MIN_CONTEXT_LENGTH_RATIO * self._profiles[answer_column].mean_length)
        is_passage = profile.is_prose and not (profile.is_query_language or is_metadata_name(column))
        return is_passage and profile.mean_length > min_length and not profile.is_repetitive

    def _is_shorter_than_context(self, column: str, assigned: Mapping[str, str]) -> bool:
        """Return whether the column is too short to be the context of the answers; it may name their document."""
        if "answer" not in assigned:
            return False
        max_length = min(self._profiles[assigned["answer"]].mean_length, MAX_TITLE_CHARACTERS)
        return self._profiles[column].mean_length < max_length

    def _can_be_answer(self, column: str, role: Role) -> bool:
        """An answer that serves as the passage cannot be a label or an index."""
        profile = self._profiles[column]
        is_label = profile.has_judgments or profile.has_grades or (profile.numbers and profile.is_list)
        return profile.is_readable and not (role.required and is_label)

    def _can_be_short_passage(self, column: str) -> bool:
        profile = self._profiles[column]
        return profile.is_readable and (not profile.is_identifier or (bool(profile.numbers) and profile.is_categorical))

    def _get_parent(self, column: str) -> str:
        """Return the name of the column in which `column` is a field, or "" for a top-level column."""
        outer_name, separator, _ = column.partition(".")
        return outer_name if separator and outer_name in self._profiles else ""

    def _get_free_columns(self, assigned: Mapping[str, str]) -> list[str]:
        """Return the columns without a role. One that filters or groups rows may also play the role of its name."""
        selectors = [column for role_name, column in assigned.items() if role_name.split()[0] in ("where", "group")]
        used = Counter(assigned.values()) - Counter(find_named_columns(_ANY_PAIR_ROLE, selectors))
        return [column for column in self._profiles if column not in used]

    def _select_texts(self, columns: list[str]) -> list[str]:
        return [
            column
            for column in columns
            if self._profiles[column].is_text and not has_name_word(column, layouts.NEGATIVE_WORDS)
        ]

    def _prefer_prose(self, columns: list[str], min_count: int = 1) -> list[str]:
        """Return `columns` without metadata. Categories and titles go too, as far as `min_count` columns remain."""
        columns = [column for column in columns if not (is_metadata_name(column) or self._is_word_label(column))]
        preferences: list[Callable[[str], bool]] = [
            lambda column: self._profiles[column].is_prose,
            lambda column: not is_title_name(column),
        ]
        for is_preferred in preferences:
            if len(preferred := list(filter(is_preferred, columns))) >= min_count:
                columns = preferred
        return columns

    def _is_word_label(self, column: str) -> bool:
        profile = self._profiles[column]
        return profile.has_grades or (profile.is_categorical and has_name_word(column, layouts.LABEL_WORDS))

    def _have_similar_lengths(self, first_column: str, second_column: str) -> bool:
        shorter, longer = sorted(self._profiles[column].mean_length for column in (first_column, second_column))
        return longer <= shorter * MAX_SIMILAR_LENGTH_RATIO

    def _drop_copies(self, columns: list[str]) -> list[str]:
        rows = [self._profiles[column].rows for column in columns]
        return [column for index, column in enumerate(columns) if rows[index] not in rows[:index]]
