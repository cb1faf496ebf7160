"""The column of each role while a worker reads a file, in which JSON keys may appear that the sample lacked."""

from collections.abc import Iterable, Mapping

from rerank_ray.errors import UserError, redact_secrets
from rerank_ray.formats import layouts
from rerank_ray.formats.column_mapping import Role, add_negatives
from rerank_ray.formats.column_names import find_named_columns, has_name_word, is_negatives_name
from rerank_ray.formats.value_conversion import Shape, normalize_word
from rerank_ray.formats.yaml_format import format_yaml_value

MAX_NOTES = 100


class RoleBinding:
    def __init__(
        self, roles: Mapping[str, Role], column_by_role: Mapping[str, str], ignored_columns: Iterable[str] = ()
    ) -> None:
        self.column_by_role = dict(column_by_role)
        self.notes: list[str] = []  # a sentence on each late key, up to MAX_NOTES
        self._roles = roles
        self._ignored_columns = list(ignored_columns)

    def get_shapes(self) -> dict[str, Shape]:
        """Return the shape of each column that has a role."""
        return {
            column: (self._roles.get(role_name) or self._roles["negatives"]).shape
            for role_name, column in self.column_by_role.items()
        }

    def add_late_key(self, key: str, location: str) -> None:
        """Read `key` from here on if it only adds to a row. Raise UserError if it might change a row's meaning."""
        if normalize_word(key) in (normalize_word(str(column)) for column in self._ignored_columns):
            return
        role_name = next((name for name, role in self._roles.items() if find_named_columns(role, [key])), None)
        if "negatives" in self._roles and (role_name == "negatives" or is_negatives_name(key)):
            role_name = "negatives"
            self.column_by_role = add_negatives(self.column_by_role, [key])
        elif role_name and self._is_optional_addition(role_name):
            self.column_by_role[role_name] = key
        elif role_name or self._resembles_judgments(key):
            raise UserError(
                f"{location}: the key {key!r} first appears here, and may change the meaning of the records. Put the "
                "records that have it in a separate source or set, or skip it with "
                f"`ignore_columns: {format_yaml_value([*self._ignored_columns, key])}`."
            )
        if len(self.notes) < MAX_NOTES:
            usage = f"read as {role_name}" if role_name else "unused"
            self.notes.append(f"{redact_secrets(location)}: the key {key!r} first appears here, and is {usage}.")

    def _is_optional_addition(self, role_name: str) -> bool:
        role = self._roles[role_name]
        return not (role.required or role_name in self.column_by_role or role.content == "passage")

    def _resembles_judgments(self, key: str) -> bool:
        contents = {role.content for role in self._roles.values()}
        has_labels = not contents.isdisjoint(("label", "labels", "negatives"))
        words = layouts.NEGATIVE_WORDS if has_labels else f"{layouts.NEGATIVE_WORDS} {layouts.LABEL_WORDS}"
        return "query" in contents and has_name_word(key, words)
