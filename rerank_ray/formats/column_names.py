"""What a column's name indicates about its purpose."""

import functools
import re

from rerank_ray.formats import layouts
from rerank_ray.formats.column_mapping import Role
from rerank_ray.formats.value_conversion import normalize_word


@functools.lru_cache(maxsize=4096)
def has_name_word(column: str, words: str) -> bool:
    """Return whether the column's name contains one of `words`, whose syntax `layouts` describes."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)  # camelCase
    name_words = re.findall(r"[^\W\d_]+", spaced_name.casefold())
    for word in words.split():
        if word.endswith("*"):
            is_match = any(name_word.startswith(word[:-1]) for name_word in name_words)
        else:
            is_match = word in column if re.match(r"[\u3400-\u9fff]", word) else word in name_words
        if is_match:
            return True
    return False


def is_metadata_name(column: str) -> bool:
    last_word = re.split(r"[\W_]", column)[-1]
    return has_name_word(column, layouts.METADATA_WORDS) and not has_name_word(last_word, layouts.TEXT_WORDS)


def is_title_name(column: str) -> bool:
    return has_name_word(column, layouts.TITLE_WORDS)


def is_inverse_name(column: str) -> bool:
    """Return whether a lower number in the column means a more relevant passage, as in `rank` or `is_negative`."""
    return has_name_word(column, f"{layouts.RANK_WORDS} {layouts.DISTANCE_WORDS} {layouts.NEGATIVE_WORDS}")


def is_negatives_name(column: str) -> bool:
    """Return whether the name alone shows that the column has negatives, as `negative_2` does."""
    return re.fullmatch(r"(hard)?neg(atives?)?\d*", normalize_word(column)) is not None


def find_named_columns(role: Role, columns: list[str], by_field: bool = False) -> list[str]:
    """Return the columns whose name (with `by_field`, also whose inner name) is an alias, most likely first."""
    names = {column: normalize_word(column.rpartition(".")[2] if by_field else column) for column in columns}
    aliases = dict.fromkeys(map(normalize_word, role.aliases))
    return [column for alias in aliases for column in columns if names[column] == alias]
