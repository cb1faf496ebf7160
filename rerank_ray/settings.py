"""How a recipe's dataclasses declare their fields: a default, a description and the allowed values."""

import dataclasses
import difflib
from collections.abc import Collection, Iterator
from typing import Any

REQUIRED: Any = "???"  # OmegaConf's marker for a missing value
AUTO = "auto"  # in place of a number, where a field's type allows a string


def setting(
    default: object,
    doc: str,
    *,
    choices: Collection[object] = (),
    low: float | None = None,
    high: float | None = None,
    omit_default: bool = False,
) -> Any:
    """Return a dataclass field. A callable `default` is a factory; `low` and `high` are inclusive.

    With `omit_default`, the default value is left out of fingerprints, so adding the field invalidates no output.
    """
    metadata = {"doc": doc, "choices": choices, "low": low, "high": high, "omit_default": omit_default}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class Section:
    def iter_validation_errors(self) -> Iterator[str]:
        """Yield a message for each error that `choices`, `low` and `high` cannot express, such as a field conflict."""
        yield from ()

    def get_fingerprint_values(self) -> dict[str, Any]:
        """Return the fields by name, as `dataclasses.asdict` does, without `omit_default` fields at their default."""
        values = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            default = field.default_factory() if callable(field.default_factory) else field.default
            if not (field.metadata.get("omit_default") and value == default):
                values[field.name] = _convert_sections(value)
        return values


def _convert_sections(value: object) -> object:
    match value:
        case Section():
            return value.get_fingerprint_values()
        case dict():
            return {key: _convert_sections(item) for key, item in value.items()}
        case list():
            return [_convert_sections(item) for item in value]
    return value


def format_suggestion(value: object, choices: Collection[object]) -> str:
    """Suggest the closest match for `value` in `choices`, or list all of them if none is close."""
    names = [str(choice) for choice in choices]
    matches = difflib.get_close_matches(str(value).lower(), names, n=1, cutoff=0.5)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(names)}"
