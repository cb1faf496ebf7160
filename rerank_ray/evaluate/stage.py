"""The evaluate stage's interface to the pipeline."""

import itertools
from typing import Any, cast

from rerank_ray.collections.source import CollectionSource
from rerank_ray.evaluate.settings import EvaluateSettings
from rerank_ray.evaluate.summary import format_summary
from rerank_ray.evaluate.summary_types import EvaluationSummary
from rerank_ray.evaluate.systems import resolve_systems
from rerank_ray.inference.endpoints.spec import get_cache_directory, make_scoring_endpoint
from rerank_ray.inference.model_spec import ModelSpec, ScorerSpec, list_tokenizer_checks, make_scorer_specs
from rerank_ray.inference.settings import ModelSettings
from rerank_ray.runtime.model_lookup import list_model_dependencies
from rerank_ray.runtime.stage import Context, ModelCheck, Stage
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageDirectories, StageResult


class EvaluateStage(Stage):
    name = "evaluate"
    output_subdirectories = ("evaluation",)
    fixed_files = ("evaluation/results.json", "evaluation/details.json")

    def __init__(self, settings: EvaluateSettings, context: Context, base_settings: ModelSettings | None) -> None:
        self._settings = settings
        self._context = context
        self._worker_request = WorkerRequest("evaluate.workers", settings.workers)
        self.systems = resolve_systems(settings, context, base_settings)
        self.depends_on = list_model_dependencies(model.settings.name for model in self.systems.models.values())
        self._judge = None
        self._endpoints = list(self.systems.endpoints.values())
        if settings.judge:
            self._judge = make_scoring_endpoint("evaluate.judge", settings.judge, get_cache_directory(context))
            self._endpoints.append(self._judge)
        self._sources: dict[str, CollectionSource] = {}
        self._retrievers: dict[str, list[ScorerSpec]] = {}
        for set_name, set_settings in settings.sets.items():
            recipe_key = f"evaluate.sets.{set_name}"
            self._sources[set_name] = CollectionSource(recipe_key, set_settings, context, "test")
            self._retrievers[set_name] = make_scorer_specs(f"{recipe_key}.retriever", set_settings.retriever, context)

    def get_fingerprint_inputs(self) -> dict[str, object]:
        sets = {}
        for set_name, source in self._sources.items():
            retrievers = [model.get_fingerprint_inputs() for model in self._retrievers[set_name]]
            sets[set_name] = source.get_fingerprint_inputs() | {"retriever": retrievers}
        run_url = self.systems.baseline_run_url
        inputs: dict[str, object] = {
            "sets": sets,
            "models": {system: model.get_fingerprint_inputs() for system, model in self.systems.rerankers.items()},
            "baseline": [self.systems.baseline, filesystem.compute_digest(run_url) if run_url else None],
            "latency": self._settings.latency_queries,
        }
        if self._judge:
            inputs["judge"] = self._judge.get_fingerprint_inputs()
        return inputs

    def check_inputs(self) -> None:
        for model in self.systems.models.values():
            model.validate()
        for retriever in itertools.chain(*self._retrievers.values()):
            if isinstance(retriever, ModelSpec):
                retriever.validate()
        for endpoint in self._endpoints:
            endpoint.validate()
        for source in self._sources.values():
            if not source.stage:  # an earlier stage's output may not exist yet
                source.layout.check_judged_queries()

    def list_model_checks(self) -> list[ModelCheck]:
        return list_tokenizer_checks(itertools.chain(self.systems.models.values(), *self._retrievers.values()))

    def estimate_cost(self) -> list[str]:
        sources = {
            set_name: source
            for set_name, source in self._sources.items()
            if not source.stage or self._context.is_published(source.stage)
        }
        lines = [f"{set_name}: {note}" for set_name, source in sources.items() for note in source.layout.notes]
        return lines + self._estimate_requests(sources) if self._endpoints else lines

    def _estimate_requests(self, sources: dict[str, CollectionSource]) -> list[str]:
        from rerank_ray.collections.loader import count_queries_and_documents
        from rerank_ray.evaluate.judge import count_max_pairs_per_query
        from rerank_ray.inference.endpoints.estimates import format_estimate, measure_workload

        workloads = []
        for set_name, source in sources.items():
            query_count, _ = count_queries_and_documents(source.layout, max_queries_for_documents=0)
            workloads.append(measure_workload(source.layout, query_count, self._settings.sets[set_name].depth))
        is_complete = len(sources) == len(self._sources)
        lines = [format_estimate(endpoint, workloads, is_complete) for endpoint in self.systems.endpoints.values()]
        if self._judge:
            workloads = [
                workload._replace(pairs_per_query=count_max_pairs_per_query(self.systems, workload.pairs_per_query))
                for workload in workloads
            ]
            lines.append(format_estimate(self._judge, workloads, is_complete))
        return lines

    def verify_published_output(self) -> bool:
        return all(endpoint.verify_stored_results() for endpoint in self._endpoints)

    def check_cluster(self) -> None:
        from rerank_ray.runtime.resources import plan_workers

        plan_workers(*self._worker_request)
        for endpoint in self._endpoints:
            endpoint.check_deployment()

    def run(self, directories: StageDirectories) -> StageResult:
        from rerank_ray.evaluate.run import run_evaluation

        summary = run_evaluation(
            self._settings,
            self.systems,
            self._judge,
            self._sources,
            self._retrievers,
            directories,
            self._worker_request,
        )
        return StageResult(filesystem.list_files_recursively(directories.staging_directory), dict(summary))

    def format_summary(self, summary: dict[str, Any]) -> str:
        return format_summary(cast(EvaluationSummary, summary))
