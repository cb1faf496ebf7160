"""The `Stage` implementation for `score`."""

from functools import cached_property
from typing import cast

from rerank_ray.collections.source import STAGE_BY_OUTPUT_PATH
from rerank_ray.formats import file_discovery
from rerank_ray.formats.column_mapping import PASSAGE, QUERY
from rerank_ray.formats.column_resolver import ColumnResolver
from rerank_ray.formats.tables import TableFragment
from rerank_ray.inference.endpoints.spec import EndpointSpec, make_model_spec
from rerank_ray.inference.model_spec import list_tokenizer_checks
from rerank_ray.inference.score_cache import format_teacher_cost
from rerank_ray.runtime.model_lookup import list_model_dependencies
from rerank_ray.runtime.stage import Context, ModelCheck, Stage
from rerank_ray.score.settings import ScoreSettings
from rerank_ray.score.summary import ScoreSummary
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageDirectories, StageResult


class ScoreStage(Stage):
    name = "score"
    output_subdirectories = ("scores",)

    def __init__(self, settings: ScoreSettings, context: Context) -> None:
        self._settings = settings
        self._context = context
        self._model = make_model_spec("score.model", settings.model, context)
        self.depends_on = list_model_dependencies([settings.model.name])
        # None unless `path` names a stage's output.
        self._producer_stage = STAGE_BY_OUTPUT_PATH.get(settings.path.rstrip("/"))

    def get_fingerprint_inputs(self) -> dict[str, object]:
        if self._producer_stage:
            input_identity = [
                self._settings.path,
                self._context.get_upstream_fingerprint(self._producer_stage, "score.path"),
            ]
        else:
            input_identity = [
                filesystem.compute_digest(url) for url in file_discovery.find_table_files(self._settings.path)
            ]
        return self._settings.get_fingerprint_values() | {
            "path": input_identity,
            "model": self._model.get_fingerprint_inputs(),
            "workers": None,
        }

    @cached_property
    def _fragments(self) -> list[tuple[TableFragment, dict[str, str]]]:
        if self._producer_stage:
            urls = self._context.output.list_published_files(
                self._producer_stage, self._settings.path.rstrip("/") + "/"
            )
        else:
            urls = file_discovery.find_table_files(self._settings.path)
        # Every column is copied to the output, so an unused label is not lost.
        resolver = ColumnResolver([{"query": QUERY, "passage": PASSAGE}], self._settings, check_unused=False)
        return [
            (fragment, resolved.column_by_role)
            for resolved in map(resolver.resolve, urls)
            for fragment in resolved.table.get_fragments()
        ]

    def list_input_notes(self) -> list[str]:
        if self._producer_stage:
            return []
        return file_discovery.format_skipped_files(file_discovery.discover_table_files(self._settings.path).skipped)

    def check_inputs(self) -> None:
        self._model.validate()
        if not self._producer_stage:
            _ = self._fragments  # opening the table validates it

    def list_model_checks(self) -> list[ModelCheck]:
        return list_tokenizer_checks([self._model])

    def estimate_cost(self) -> list[str]:
        if not isinstance(self._model, EndpointSpec):
            return []
        from rerank_ray.inference.endpoints.estimates import format_estimate, measure_table_workloads

        workloads = [] if self._producer_stage else measure_table_workloads(self._fragments, self._settings.max_rows)
        return [format_estimate(self._model, workloads)]

    def verify_published_output(self) -> bool:
        return not isinstance(self._model, EndpointSpec) or self._model.verify_stored_results()

    def check_cluster(self) -> None:
        from rerank_ray.runtime.resources import plan_workers

        plan_workers("score.workers", self._settings.workers)
        if isinstance(self._model, EndpointSpec):
            self._model.check_deployment()

    def run(self, directories: StageDirectories) -> StageResult:
        from rerank_ray.score.run import score_table

        files, summary = score_table(self._fragments, self._model, self._settings, directories)
        return StageResult(files, dict(summary))

    def format_summary(self, summary: dict[str, object]) -> str:
        score_summary = cast(ScoreSummary, summary)
        unscored_count = score_summary["unscored"]
        if cost := score_summary.get("endpoint_cost"):
            return f"{format_teacher_cost(cost, 'The endpoint')}\nRows with a null score: {unscored_count:,}."
        scored_count = score_summary["rows"] - unscored_count
        pairs_per_second = scored_count / (score_summary["seconds"] or 1)
        truncated_fraction = score_summary["cut_short"] / max(scored_count, 1)
        text = (
            f"Scored {scored_count:,} pairs, {pairs_per_second:,.0f} a second; {truncated_fraction:.1%} were truncated."
        )
        if unscored_count:
            text += f" {unscored_count:,} rows have a null score, since a side is empty or past the size limit."
        return text
