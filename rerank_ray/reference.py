"""Print docs/recipe.md from the recipe's dataclasses: `python -m rerank_ray.reference`."""

import dataclasses
import json
import typing
from collections.abc import Iterator

from rerank_ray.inference.settings import ModelSettings, RetrieverSettings
from rerank_ray.recipe import Recipe
from rerank_ray.settings import REQUIRED, Section

MAX_LISTED_CHOICES = 14
INTRODUCTION = """# Recipe reference

Made from the dataclasses by `python -m rerank_ray.reference`.

- Any key can be overridden on the command line, as in `train.pairs.epochs=3`. An item of a list has its index
  from 0, as in `distill.teacher.1.max_length=256`.
- A list of one may be written as its item, a model as its name, and a set or collection as its path.
- Relative paths start from the current directory. `${recipe_folder:}` is the recipe's directory and `${oc.env:NAME}` an
  environment variable.
- `dataset/train`, `dataset/val`, `dataset/test`, `held_out/SOURCE`, `generated_test/COLLECTION`, `benchmark` and
  `benchmark_train` name an earlier stage's output. Write `./benchmark` for your own directory of such a name.
"""


def format_reference() -> str:
    return "\n".join([INTRODUCTION, *_iter_section_tables(Recipe, "", {})])


def _iter_section_tables(section_type: type[Section], path: str, documented_paths: dict[type, str]) -> Iterator[str]:
    """Yield the Markdown table of `section_type`, then those of its subsections.

    `documented_paths` records where each type has its table, so that a type that recurs gets a cross-reference.
    """
    documented_paths[section_type] = path
    annotations = typing.get_type_hints(section_type)
    rows = []
    subsection_tables: list[str] = []
    fields = dataclasses.fields(section_type)
    inherited_note = []
    if section_type is RetrieverSettings:
        fields = fields[len(dataclasses.fields(ModelSettings)) :]
        inherited_note = [f"The keys of `{documented_paths[ModelSettings]}`, and:", ""]
    for field in fields:
        description = field.metadata["doc"]
        subsection_type, path_suffix = _find_section_type(annotations[field.name])
        if subsection_type in documented_paths:
            description += f" Keys as in `{documented_paths[subsection_type]}`."
        elif subsection_type:
            subsection_path = f"{path}.{field.name}{path_suffix}".lstrip(".")
            subsection_tables += _iter_section_tables(subsection_type, subsection_path, documented_paths)
        choices = field.metadata["choices"]
        if 0 < len(choices) <= MAX_LISTED_CHOICES:
            description += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
        description = description.replace("|", "\\|")
        default = _format_default(field, is_section=subsection_type is not None)
        rows.append(f"| `{field.name}` | {default} | {description} |")
    heading = f"## `{path}`" if path else "## Top level"
    yield "\n".join([heading, "", *inherited_note, "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
    yield from subsection_tables


def _format_default(field: dataclasses.Field, *, is_section: bool) -> str:
    default = field.default_factory() if callable(field.default_factory) else field.default
    if default == REQUIRED:
        return "required"
    if is_section or default in (None, [], {}):
        return ""
    return f"`{json.dumps(default)}`"


def _find_section_type(annotation: object, path_suffix: str = "") -> tuple[type[Section] | None, str]:
    """Return the first section type in `annotation`, and the path suffix `.NAME` if it is a mapping's value type."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation, path_suffix
    if typing.get_origin(annotation) is dict:
        path_suffix = ".NAME"
    for type_argument in typing.get_args(annotation):
        section_type, nested_suffix = _find_section_type(type_argument, path_suffix)
        if section_type:
            return section_type, nested_suffix
    return None, ""


if __name__ == "__main__":
    print(format_reference(), end="")
