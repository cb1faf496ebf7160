"""The curate stage's interface to the pipeline."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import pyarrow.compute as pc

from rerank_ray.collections.source import CollectionSource, make_evaluation_sources
from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.settings import CurateSettings
from rerank_ray.curate.sources import SourceReadTask, Sources, read, summarize_columns
from rerank_ray.curate.summary import CurateSummary, format_summary
from rerank_ray.errors import redact_secrets
from rerank_ray.formats.column_mapping import format_columns
from rerank_ray.formats.settings import CollectionFileSettings, CollectionSettings
from rerank_ray.inference.endpoints.spec import EndpointSpec, make_model_spec
from rerank_ray.inference.model_spec import ModelSpec, list_tokenizer_checks
from rerank_ray.runtime.stage import Context, ModelCheck, Stage
from rerank_ray.storage.output_directory import StageDirectories, StageResult


class CurateStage(Stage):
    name = "curate"
    output_subdirectories = ("dataset", "rejected")
    fixed_files = ("dataset/README.md", "dataset/stats.json")

    def __init__(
        self, settings: CurateSettings, context: Context, evaluation_settings: Mapping[str, CollectionSettings]
    ) -> None:
        self._context = context
        self._sources = Sources(settings)
        self._rules = [settings.resolve_rules(source) for source in self._sources.settings.values()]
        # This stage's own splits are already disjoint, so they need no overlap check.
        self._evaluation_sets = [
            collection
            for collection in make_evaluation_sources(evaluation_settings, context)
            if collection.stage != self.name
        ]
        # Both are keyed by source index.
        self._corpora: dict[int, CollectionSource] = {}
        self._teachers: dict[int, ModelSpec | EndpointSpec] = {}
        for source_index, (name, source) in enumerate(self._sources.settings.items()):
            if source.corpus:
                corpus = dataclasses.replace(
                    source.corpus,
                    path=None,
                    corpus=CollectionFileSettings(path=source.corpus.path),
                    run=CollectionFileSettings(path=source.run) if source.run else None,
                )
                self._corpora[source_index] = CollectionSource(f"curate.sources.{name}", corpus, context, "train")
            if source.teacher:
                self._teachers[source_index] = make_model_spec(
                    f"curate.sources.{name}.teacher", source.teacher, context
                )

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        return {
            "sources": self._sources.get_fingerprint_inputs(),
            "rules": [rules.get_fingerprint_values() for rules in self._rules],
            "evaluation": sorted(collection.get_query_fingerprint() for collection in self._evaluation_sets),
            "corpora": {
                source_index: corpus.get_fingerprint_inputs() for source_index, corpus in self._corpora.items()
            },
            "teachers": {
                source_index: teacher.get_fingerprint_inputs() for source_index, teacher in self._teachers.items()
            },
            "seed": self._context.seed,
        }

    @cached_property
    def _read_tasks(self) -> list[SourceReadTask]:
        return self._sources.readings()

    def list_input_notes(self) -> list[str]:
        return self._sources.notes

    def check_inputs(self) -> None:
        self._context.output.check_no_own_inputs(self.name, self._sources.urls)
        for teacher in self._teachers.values():
            teacher.validate()
        # Evaluating these properties opens the input files, which raises UserError for an invalid one.
        _ = self._read_tasks
        for collection in (*self._evaluation_sets, *self._corpora.values()):
            if not collection.stage:
                _ = collection.layout

    def list_model_checks(self) -> list[ModelCheck]:
        return list_tokenizer_checks(self._teachers.values())

    def estimate_cost(self) -> list[str]:
        column_lines = [
            format_columns(name, columns["roles"], columns["unused"])
            for source_index, name in enumerate(self._sources.settings)
            for columns in summarize_columns(self._read_tasks, source_index)
        ]
        teacher_lines = [
            f"{name}: its teacher would score at most {1 + source.mined} pairs for each row"
            for name, source in self._sources.settings.items()
            if source.teacher
        ]
        request_lines = [
            self._estimate_requests(source_index, teacher)
            for source_index, teacher in self._teachers.items()
            if isinstance(teacher, EndpointSpec)
        ]
        return column_lines + teacher_lines + request_lines

    def _estimate_requests(self, source_index: int, teacher: EndpointSpec) -> str:
        from rerank_ray.inference.endpoints.estimates import format_estimate, measure_pair_workload

        source = list(self._sources.settings.values())[source_index]
        workloads = [
            measure_pair_workload(rows.filter(pc.field("source") == source_index), 1 + source.mined)
            for task in self._read_tasks
            if any(binding.source_index == source_index for binding in task.bindings)
            for rows in read(task)
        ]
        return format_estimate(teacher, workloads)

    def run(self, directories: StageDirectories) -> StageResult:
        from rerank_ray.curate.run import MiningResources, run_curation

        context = CurationContext(
            source_names=list(self._sources.settings),
            sources=list(self._sources.settings.values()),
            rules=self._rules,
            redacted_urls=[redact_secrets(url) for url in self._sources.urls],
            directories=directories,
            seed=self._context.seed,
        )
        mining_resources = MiningResources(
            corpora={source_index: corpus.layout for source_index, corpus in self._corpora.items()},
            teachers=self._teachers,
            score_cache_directory=self._context.output.teacher_scores_directory,
        )
        evaluation_layouts = [collection.layout for collection in self._evaluation_sets]
        return run_curation(self._read_tasks, context, evaluation_layouts, mining_resources)

    def format_summary(self, summary: dict[str, Any]) -> str:
        return format_summary(cast(CurateSummary, summary))
