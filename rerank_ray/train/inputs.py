"""Find the files that a phase trains and validates on."""

import math
from collections.abc import Collection
from typing import Literal, NamedTuple

from rerank_ray.errors import UserError
from rerank_ray.settings import AUTO
from rerank_ray.storage.output_directory import OutputDirectory
from rerank_ray.train.settings import DEFAULT_LIST_LOSS, TEACHER_LOSSES, PhaseSettings

# By phase and by the stage that writes the phase's input.
INPUT_DIRECTORIES = {
    ("pairs", "curate"): "dataset",
    ("lists", "curate"): "dataset/lists",
    ("lists", "distill"): "lists",
}

type Split = Literal["training", "generated", "validation"]


class SplitFiles(NamedTuple):
    """The Parquet files of one split."""

    split: Split
    urls: list[str]
    row_count: int
    list_size: int  # the usual number of pairs in a row
    max_rows: int | None = None  # a larger split is sampled


class PhaseInput(NamedTuple):
    """The rows from one producer. A phase may have several."""

    files: list[SplitFiles]
    has_scores: bool
    has_labels: bool


def find_published_input(output: OutputDirectory, phase_name: str, stage_name: str) -> PhaseInput:
    summary = output.read_manifest(stage_name).summary
    if phase_name == "lists" and stage_name == "curate":
        if "lists" not in summary:
            return PhaseInput([], has_scores=False, has_labels=False)
        summary = summary["lists"]

    def list_files(name_prefix: str) -> list[str]:
        return output.list_published_files(stage_name, f"{INPUT_DIRECTORIES[phase_name, stage_name]}/{name_prefix}")

    list_size = summary.get("list_size", 1)
    generated = SplitFiles("generated", list_files("train-made-"), summary.get("generated_count", 0), list_size)
    training_urls = sorted(set(list_files("train")) - set(generated.urls))
    training = SplitFiles("training", training_urls, summary["splits"]["train"] - generated.row_count, list_size)
    validation_list_size = summary.get("validation_list_size", list_size)
    validation = SplitFiles("validation", list_files("val"), summary["splits"]["val"], validation_list_size)
    return PhaseInput(
        [training, generated, validation], summary.get("has_scores", False), summary.get("has_labels", True)
    )


def merge_inputs(inputs: Collection[PhaseInput], phase: PhaseSettings, max_validation_pairs: int) -> list[SplitFiles]:
    """Return one entry for each split, with the training split first."""

    def merge_splits(*splits: Split) -> SplitFiles:
        parts = [files for phase_input in inputs for files in phase_input.files if files.split in splits]
        return SplitFiles(
            split=splits[0],
            urls=[url for files in parts for url in files.urls],
            row_count=sum(files.row_count for files in parts),
            list_size=max([1, *(files.list_size for files in parts)]),
        )

    validation = merge_splits("validation")
    validation = validation._replace(max_rows=math.ceil(max_validation_pairs / validation.list_size))
    training = merge_splits("training")
    # A length that the recipe states applies to all lists alike.
    has_automatic_length = phase.epochs == AUTO and not (phase.max_steps or phase.max_rows)
    if has_automatic_length and training.row_count:
        return [training, merge_splits("generated"), validation]
    return [merge_splits("training", "generated")._replace(max_rows=phase.max_rows), validation]


def check_list_targets(phase: PhaseSettings, inputs: Collection[PhaseInput]) -> None:
    """Raise UserError if a loss of `phase` has no targets in any input."""
    has_scores = any(phase_input.has_scores for phase_input in inputs)
    has_labels = any(phase_input.has_labels for phase_input in inputs)
    losses_without_targets = []
    for loss_name in phase.loss:
        has_targets = has_scores if loss_name in TEACHER_LOSSES else has_labels
        if not has_targets:
            losses_without_targets.append(loss_name)
    if not losses_without_targets:
        return
    if phase.loss == DEFAULT_LIST_LOSS and len(losses_without_targets) < len(phase.loss):
        return  # either of the default losses is sufficient
    loss_name = losses_without_targets[0]
    requirement = "a teacher" if loss_name in TEACHER_LOSSES else "a collection with judgments"
    raise UserError(f"train.lists.loss: {loss_name} needs {requirement} in distill")
