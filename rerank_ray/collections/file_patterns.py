"""Inference of each file's role, subset and split from its path."""

import re
from collections.abc import Collection

from fsspec.utils import compressions

from rerank_ray.errors import UserError
from rerank_ray.formats.file_discovery import FORMAT_BY_EXTENSION
from rerank_ray.formats.settings import CollectionSettings

FILE_ROLE_PATTERNS = {
    "corpus": "corpus|passages|documents|docs|collection",
    "queries": "queries|topics",
    "qrels": "qrels|data|default",  # MTEB stores qrels in its default configuration
    "top_ranked": "top_ranked",
}
# Words that identify a file only if no file matches FILE_ROLE_PATTERNS, because other files have them too.
FALLBACK_ROLE_PATTERNS = {
    "queries": "queries|query|topics|questions?",
    "qrels": "qrels?|labels?|judge?ments?|relevance",
}
# The role of a table that contains the entire collection. This value is part of stage fingerprints.
SINGLE_TABLE_ROLE = "whole"

_ANY_ROLE_PATTERN = "|".join(FILE_ROLE_PATTERNS.values())
_NON_SPLIT_WORD_PATTERN = "|".join(
    [_ANY_ROLE_PATTERN, *FALLBACK_ROLE_PATTERNS.values(), *FORMAT_BY_EXTENSION, *compressions, "top|ranked|txt|"]
)
_SHARD_SUFFIX_PATTERN = r"(-\d+-of-\d+[-\w]*|-\d{5,}|part[-_]?\d+|(?<=/)\d+)(?=\.)"
_CANONICAL_SPLITS = {"train": "train", "test": "test", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev"}


class ChoiceError(UserError):
    """The recipe must set `key`, which is `split` or `subset`, to one of `choices`."""

    key: str
    choices: list[str]


def _make_choice_error(problem: str, key: str, choices: Collection[str]) -> ChoiceError:
    error = ChoiceError(f"{problem}; set `{key}` to one of {', '.join(sorted(choices))}")
    error.key = key
    error.choices = sorted(choices)
    return error


def matches_file_role(path: str, file_role: str) -> bool:
    return bool(re.search(rf"(^|[/.-])({FILE_ROLE_PATTERNS[file_role]})([/._-]|$)", path, re.I))


def contains_word(path: str, word_pattern: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({word_pattern})(?![a-z])", path, re.I))


def select_subset_files(paths: list[str], root: str, subset: str | None) -> list[str]:
    """Return the paths of `subset`. Without one, return all `paths`, which must not span several subsets."""
    paths_by_subset = _group_by_prefix(paths) or _group_by_shared_word(paths)
    if subset is None and len(paths_by_subset) > 1:
        raise _make_choice_error(f"{root} has several subsets", "subset", paths_by_subset)
    if not subset:
        return paths
    subset_paths = _select_by_prefix(paths, subset) or paths_by_subset.get(subset)
    if subset_paths:
        return subset_paths
    if not paths_by_subset:
        raise UserError(f"{root} has no subset '{subset}'; remove `subset`")
    raise _make_choice_error(f"{root} has no subset '{subset}'", "subset", paths_by_subset)


def _select_by_prefix(paths: list[str], subset: str) -> list[str]:
    return [path for path in paths if re.match(rf"{re.escape(subset)}(/|-({_ANY_ROLE_PATTERN})[./])", path)]


def _group_by_prefix(paths: list[str]) -> dict[str, list[str]]:
    """Group MTEB's files, such as `ru-corpus/` and `ru-queries/`, by subset."""
    corpus_pattern = rf"([^/]+?)[-/](?:{FILE_ROLE_PATTERNS['corpus']})[./]"
    prefixes = {match[1] for path in paths if (match := re.match(corpus_pattern, path))}
    return {prefix: _select_by_prefix(paths, prefix) for prefix in prefixes - {"corpus", "passages"}}


def _group_by_shared_word(paths: list[str]) -> dict[str, list[str]]:
    """Group files by a word that only some of the corpus and some of the qrels have, as MIRACL's language is."""
    words_by_path = {path: set(_get_split_label(path, None).split("-")) for path in paths}
    varying_words = []
    for file_role in ("corpus", "qrels"):
        word_sets = [words for path, words in words_by_path.items() if matches_file_role(path, file_role)] or [set()]
        varying_words.append(set.union(*word_sets) - set.intersection(*word_sets))
    subsets = {word for word in set.intersection(*varying_words) - _CANONICAL_SPLITS.keys() if word.isalpha()}
    return {
        subset: [path for path, words in words_by_path.items() if subset in words or words.isdisjoint(subsets)]
        for subset in subsets
    }


def select_split_files(
    paths: list[str], root: str, file_role: str, settings: CollectionSettings, default_split: str
) -> tuple[list[str], str | None]:
    """Return the files of the requested split, and None. `paths` are relative to `root`.

    If there are none, fall back to the only split: return its files, and its name if it is a standard one. A
    fallback never replaces an explicit `settings.split`.
    """
    if not paths:
        raise UserError(f"{root} contains no table, and no corpus with queries")
    requested_split = (settings.split or default_split).lower()
    label_by_path = {path: _get_split_label(path, settings.subset) for path in paths}
    labels = set(label_by_path.values())
    # These files may have arbitrary names, so only standard split names distinguish their splits.
    allows_any_name = file_role in (SINGLE_TABLE_ROLE, "corpus")

    fallback_split = None
    selected_labels = _match_split_labels(labels, requested_split)
    if not selected_labels:
        standard_splits = {word for label in labels for word in label.split("-") if word in _CANONICAL_SPLITS}
        available_splits = standard_splits if allows_any_name else labels
        has_named_split = bool(available_splits - {""})
        # MTEB stores the queries of all splits under one split's name. PIRB's queries.jsonl contains qrels.
        is_shared_by_splits = file_role == "corpus" or (
            file_role == "queries" and len(labels) == 1 and "queries.jsonl" not in paths[0]
        )
        contradicts_setting = settings.split and has_named_split and not is_shared_by_splits
        if contradicts_setting or len(available_splits) > 1:
            file_description = "files" if file_role == SINGLE_TABLE_ROLE else file_role
            problem = f"{root} has no {file_description} for the split '{requested_split}'"
            raise _make_choice_error(problem, "split", available_splits - {""})
        selected_labels = labels
        if file_role != "corpus" and standard_splits:
            fallback_split = min(standard_splits)

    if len(selected_labels) > 1 and not allows_any_name:
        raise _make_choice_error(f"{root} has several splits of {file_role}", "split", selected_labels)
    return [path for path in paths if label_by_path[path] in selected_labels], fallback_split


def select_queries_for_qrels(paths: list[str], qrels_path: str, subset: str | None) -> list[str]:
    """Return the query files whose split is named most like that of `qrels_path`, or [] if no single split is.

    `qrels.dev.small.tsv` selects `queries.dev.small.tsv`, or else `queries.dev.tsv`, or else `queries.tsv`.
    """
    qrels_words = _get_split_words(qrels_path, subset)
    words_by_path = {path: _get_split_words(path, subset) for path in paths}
    matches = {words for words in words_by_path.values() if qrels_words and words <= qrels_words}
    best_matches = {words for words in matches if not any(words < other_words for other_words in matches)}
    return [path for path in paths if {words_by_path[path]} == best_matches]


def _get_split_words(path: str, subset: str | None) -> frozenset[str]:
    return frozenset(_CANONICAL_SPLITS.get(word, word) for word in _get_split_label(path, subset).split("-") if word)


def _match_split_labels(labels: set[str], split: str) -> set[str]:
    """Return the labels that equal `split`, or else those that equal a synonym, or else those that contain one."""
    canonical_split = _CANONICAL_SPLITS.get(split)
    synonyms = {split} | {name for name, canonical in _CANONICAL_SPLITS.items() if canonical == canonical_split}
    if exact_matches := labels & {_get_split_label(split, None)}:
        return exact_matches
    if synonym_matches := labels & synonyms:
        return synonym_matches
    synonym_labels = [_get_split_label(synonym, None) for synonym in synonyms]
    return {label for label in labels if any(f"-{synonym}-" in f"-{label}-" for synonym in synonym_labels)}


def _get_split_label(path: str, subset: str | None) -> str:
    """Return the distinct words of `path`, joined by dashes, without its subset, role, extensions and shard number."""
    path = re.sub(_SHARD_SUFFIX_PATTERN, "", f"/{path.lower()}")
    if subset:
        path = re.sub(rf"(?<=[/_.-]){re.escape(subset.lower())}(?=[/_.-])", "", path)
    words = [word for word in re.split(r"[/_.-]", path) if not re.fullmatch(_NON_SPLIT_WORD_PATTERN, word)]
    return "-".join(dict.fromkeys(words))
