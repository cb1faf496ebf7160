"""Detection, for `init`, of the settings with which a recipe can read a directory as a collection."""

from typing import Any, NamedTuple

from rerank_ray.collections.file_patterns import SINGLE_TABLE_ROLE, ChoiceError
from rerank_ray.collections.file_selection import (
    ROLES_WITH_PATH_SETTING,
    FileSelection,
    MissingCorpusError,
    MixedDirectoryError,
    has_trec_lines,
    is_text_table_file,
)
from rerank_ray.collections.grades import UnknownLabelError
from rerank_ray.collections.layout import MAX_LISTED_NAMES, Layout
from rerank_ray.collections.normalization import read_collection_tables
from rerank_ray.collections.source import CollectionSource
from rerank_ray.errors import UserError
from rerank_ray.formats import trec
from rerank_ray.formats.settings import CollectionFileSettings, CollectionSettings
from rerank_ray.formats.tables import TableFragment
from rerank_ray.formats.yaml_format import format_yaml_value
from rerank_ray.runtime.stage import Context
from rerank_ray.settings import REQUIRED
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory

_DEFAULT_SPLIT = "test"


class DetectedCollection(NamedTuple):
    settings: dict[str, Any]  # keys and values as the recipe will have them
    layout: Layout
    sample_texts: list[str]  # of the corpus
    note: str  # what the user should check


def detect_collection(file_settings: dict[str, Any], sample_size: int) -> DetectedCollection | None:
    """Return the collection in the directory `file_settings["path"]`, or None if that has only tables of texts."""
    settings = dict(file_settings)
    notes: list[str] = []
    try:
        files = _select_files(settings, notes)
    except MissingCorpusError as error:
        raise _make_recipe_error(error, settings) from None
    except UserError:
        return None
    if SINGLE_TABLE_ROLE in files.urls_by_role:
        return None
    if guessed_paths := _guess_id_files(files, settings):
        settings |= guessed_paths
        notes.append(f"Check {' and '.join(f'`{key}`' for key in guessed_paths)}, guessed from the files' lines.")

    try:
        layout = _detect_layout(settings)
        if layout.has_qrels:
            layout.check_judged_queries()
    except UserError as error:
        if files.urls_by_role.keys() == {"corpus"} and "corpus" not in files.urls_by_role["corpus"][0]:
            return None  # a table of texts may be named documents.csv
        raise _make_recipe_error(error, settings) from None

    corpus_task = next((task for task in layout.read_tasks if task.table_kind == "corpus"), None)
    if corpus_task is None:
        return None
    texts = next(read_collection_tables(corpus_task))["corpus"]["text"][:sample_size].to_pylist()
    if labels := _find_unknown_labels(layout):
        settings["labels"] = dict.fromkeys(labels, REQUIRED)
        notes.append(f"Replace each {REQUIRED} with a grade: 0 for irrelevant, 1 or more for relevant.")
    return DetectedCollection(settings, layout, texts, " ".join(notes))


def count_training_queries(collection: DetectedCollection) -> int:
    """Return the size of the collection's `train` split, or 0 unless that differs from the split that is evaluated."""
    from rerank_ray.collections.loader import count_queries_and_documents  # it imports Ray

    try:
        layout = _detect_layout(collection.settings | {"split": "train"})
    except UserError:
        return 0
    if "labels" in collection.settings or _list_table_urls(layout) == _list_table_urls(collection.layout):
        return 0
    query_count, _ = count_queries_and_documents(layout, max_queries_for_documents=0)
    return query_count


def _list_table_urls(layout: Layout) -> set[str]:
    table_urls = {task.fragment.table.url for task in layout.read_tasks if isinstance(task.fragment, TableFragment)}
    return table_urls | {file.url for file in layout.trec_files}


def _detect_layout(settings: dict[str, Any]) -> Layout:
    context = Context(OutputDirectory(""), seed=0, precision="", trust_remote_code=False)
    return CollectionSource("init", _make_settings(settings), context, _DEFAULT_SPLIT).layout


def _select_files(settings: dict[str, Any], notes: list[str]) -> FileSelection:
    """Return the collection's files. Each choice that this requires is added to `settings`, and to `notes`."""
    files = FileSelection(_make_settings(settings), _DEFAULT_SPLIT)
    try:
        files.add_collection_path()
        files.add_file_paths()
    except MixedDirectoryError:
        settings["corpus"] = settings.pop("path")
    except ChoiceError as error:
        if error.key in settings:
            raise
        settings[error.key] = min(error.choices, key=lambda choice: ("train" in choice, "test" not in choice))
        notes.append(f"Check `{error.key}`, which may be {', '.join(error.choices)}.")
    else:
        return files
    return _select_files(settings, notes)


def _guess_id_files(files: FileSelection, settings: dict[str, Any]) -> dict[str, str]:
    """Return the paths of qrels and of a run that are among the skipped files, if each has only one candidate."""
    if "queries" not in files.urls_by_role or len(files.skipped_paths) > MAX_LISTED_NAMES:
        return {}
    paths_by_role: dict[trec.FileType, list[str]] = {"qrels": [], "run": []}
    for relative_path in filter(is_text_table_file, files.skipped_paths):
        file_role: trec.FileType = "run" if relative_path.partition(".")[0].lower() == "run" else "qrels"
        path = f"{settings['path'].rstrip('/')}/{relative_path}"
        url = filesystem.resolve_url(path)
        if file_role not in files.urls_by_role and has_trec_lines(url, file_role, settings.get("encoding", "utf-8")):
            paths_by_role[file_role].append(path)
    return {file_role: paths[0] for file_role, paths in paths_by_role.items() if len(paths) == 1}


def _make_settings(settings: dict[str, Any]) -> CollectionSettings:
    files = {key: CollectionFileSettings(path=settings[key]) for key in ROLES_WITH_PATH_SETTING if key in settings}
    values: dict[str, Any] = settings | files
    return CollectionSettings(**values)


def _find_unknown_labels(layout: Layout) -> list[str]:
    """Return the labels that need a grade, judging by the first batch of each qrels table."""
    for task in layout.read_tasks:
        if task.table_kind == "qrels":
            try:
                next(read_collection_tables(task), None)
            except UnknownLabelError as error:
                return error.labels
    return []


def _make_recipe_error(error: UserError, settings: dict[str, Any]) -> UserError:
    """Complete the advice of `error`, which assumes that there is a recipe to edit."""
    recipe = format_yaml_value({"output": "runs/mine", "evaluate": {"sets": {"mine": settings}}})
    return UserError(f"{error}\nNo recipe was written; start from `{recipe}`.")
