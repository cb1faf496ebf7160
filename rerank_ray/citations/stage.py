"""The `Stage` implementation for `citations`."""

from functools import cached_property
from typing import cast

from rerank_ray.citations.paper_reader import PAPER_ROLES
from rerank_ray.citations.settings import CitationSettings
from rerank_ray.citations.summary import CitationSummary, format_counts
from rerank_ray.formats import file_discovery
from rerank_ray.formats.schema_detection import open_fragments
from rerank_ray.formats.tables import TableFragment
from rerank_ray.runtime.stage import Context, Stage
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageDirectories, StageResult


class CitationsStage(Stage):
    name = "citations"
    output_subdirectories = ("benchmark",)
    fixed_files = ("benchmark/README.md",)

    def __init__(self, settings: CitationSettings, context: Context) -> None:
        self._settings = settings
        self._seed = context.seed
        self._urls, self._skipped_files = file_discovery.discover_table_files(settings.papers)

    def get_fingerprint_inputs(self) -> dict[str, object]:
        return self._settings.get_fingerprint_values() | {
            "papers": sorted(map(filesystem.compute_digest, self._urls)),
            "seed": self._seed,
        }

    @cached_property
    def _fragments(self) -> list[tuple[TableFragment, dict[str, str]]]:
        return open_fragments(self._urls, PAPER_ROLES, self._settings)

    def list_input_notes(self) -> list[str]:
        return file_discovery.format_skipped_files(self._skipped_files)

    def check_inputs(self) -> None:
        _ = self._fragments  # opening the table validates it

    def run(self, directories: StageDirectories) -> StageResult:
        from rerank_ray.citations.run import build_benchmarks

        files, summary = build_benchmarks(self._fragments, self._settings, directories, self._seed)
        return StageResult(files, dict(summary))

    def format_summary(self, summary: dict[str, object]) -> str:
        citation_summary = cast(CitationSummary, summary)
        lines = [f"The papers: {format_counts(citation_summary['table'])}"]
        for set_name, set_counts in citation_summary["sets"].items():
            lines.append(f"{set_name}/: {format_counts(set_counts)}")
        if citation_summary["sets"]["benchmark"]["queries"] < self._settings.queries:
            lines.append(f"Note: the table does not have the {self._settings.queries:,} queries that were asked for.")
        return "\n".join(lines)
