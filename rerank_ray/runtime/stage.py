"""The interface between the pipeline and its stages."""

import dataclasses
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from rerank_ray.errors import UserError
from rerank_ray.storage.input_snapshot import InputSnapshot
from rerank_ray.storage.output_directory import OutputDirectory, StageDirectories, StageResult

type ModelCheck = Callable[[], None]  # picklable; raises UserError


def compute_fingerprint(value: object) -> str:
    """Return a hash of a JSON-serializable `value` that does not depend on key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Context:
    """What a stage needs to know about the run."""

    output: OutputDirectory
    seed: int
    precision: str
    trust_remote_code: bool
    tokenizer: str | None = None  # the model whose tokenizer splits documents, unless a collection names another
    tokenizer_revision: str | None = None
    planned_fingerprints: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of earlier stages, by name

    def is_published(self, stage_name: str) -> bool:
        """Return whether the output of `stage_name` that a later stage will read exists already."""
        return self.output.is_current(stage_name, self.planned_fingerprints.get(stage_name))

    def get_upstream_fingerprint(self, stage_name: str, setting_name: str) -> str:
        """Return the fingerprint that the output of `stage_name` will have when a later stage starts.

        Raises UserError, citing `setting_name`, if that stage is neither planned nor published.
        """
        if stage_name in self.planned_fingerprints:
            return self.planned_fingerprints[stage_name]
        self.output.finish_publishing(stage_name)
        if not self.output.is_current(stage_name):
            raise UserError(
                f"{setting_name} needs the output of {stage_name}, which is missing or incomplete in "
                f"{self.output.root}. Run `build` with a '{stage_name}' section in the recipe."
            )
        return self.output.read_manifest(stage_name).fingerprint


class Stage(ABC):
    name: ClassVar[str]
    output_subdirectories: ClassVar[tuple[str, ...]]
    # Output paths known in advance, so that a conflict with a user's file is reported before the stage runs.
    fixed_files: ClassVar[tuple[str, ...]] = ()
    # The stages whose output this one reads and that are not reproducible; see `runtime.dependencies`.
    depends_on: Sequence[str] = ()

    @cached_property
    def fingerprint(self) -> str:
        with self.input_snapshot.record_files():
            return compute_fingerprint(self.get_fingerprint_inputs())

    @cached_property
    def input_snapshot(self) -> InputSnapshot:
        """The local files whose digests are in `fingerprint`."""
        return InputSnapshot()

    @abstractmethod
    def get_fingerprint_inputs(self) -> object:
        """Return all that determines the result, JSON-serializable: settings and input digests, but no input paths."""

    @abstractmethod
    def check_inputs(self) -> None:
        """Raise UserError for invalid input that can be detected without Ray."""

    def list_model_checks(self) -> list[ModelCheck]:
        """Return the further checks that import transformers, which would cost the driver seconds and 0.5 GB."""
        return []

    def list_input_notes(self) -> list[str]:
        """Return lines on the input files that the stage skips. These affect neither fingerprint nor stored summary."""
        return []

    def estimate_cost(self) -> list[str]:
        """Return lines for a dry run that state the stage's cost, as far as it is known without Ray."""
        return []

    def verify_published_output(self) -> bool:
        """Return whether output with this fingerprint is valid, given inputs that only a request can identify."""
        return True

    def check_cluster(self) -> None:
        """Raise UserError if the cluster can never provide the resources that the stage needs."""
        from rerank_ray.runtime import resources

        resources.get_max_cpu_count()

    @abstractmethod
    def run(self, directories: StageDirectories) -> StageResult:
        """Write the stage's files to `directories.staging_directory`."""

    @abstractmethod
    def format_summary(self, summary: dict[str, object]) -> str:
        """Return this stage's section of the summary that is printed after a run."""
