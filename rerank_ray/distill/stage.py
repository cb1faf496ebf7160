"""The `Stage` implementation for `distill`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from rerank_ray.collections.source import GENERATED_TEST_PREFIX, CollectionSource, make_evaluation_sources
from rerank_ray.distill.local_generator import LocalGeneratorSpec
from rerank_ray.distill.settings import SUFFICIENT_QUERY_COUNT, DistillSettings, SourceCollection
from rerank_ray.distill.summary import DistillSummary
from rerank_ray.errors import UserError
from rerank_ray.formats.settings import CollectionSettings
from rerank_ray.inference.endpoints.apis import GenerationApi
from rerank_ray.inference.endpoints.spec import EndpointSpec, get_cache_directory, make_model_spec
from rerank_ray.inference.model_spec import BM25Spec, list_tokenizer_checks, make_scorer_specs
from rerank_ray.inference.score_cache import format_endpoint_usage, format_teacher_cost
from rerank_ray.runtime.stage import Context, ModelCheck, Stage
from rerank_ray.settings import format_suggestion
from rerank_ray.storage.output_directory import StageDirectories, StageResult


class DistillStage(Stage):
    name = "distill"
    output_subdirectories = ("lists",)

    def __init__(
        self,
        settings: DistillSettings,
        context: Context,
        sets: Mapping[str, CollectionSettings],
        grouped_source_names: Sequence[str] | None,
    ) -> None:
        """`sets` are the evaluation sets, whose queries are excluded from the lists.

        `grouped_source_names` are the sources that curate splits by `group`, or None if the recipe has no `curate`.
        """
        self._settings = settings
        self._context = context
        self._grouped_source_names = grouped_source_names
        self._cache_directory = get_cache_directory(context, settings.store)
        self._teacher_members = [
            BM25Spec() if member.is_bm25 else make_model_spec("distill.teacher", member, context, settings.store)
            for member in settings.teacher or ()
        ]
        self._query_generator = self._make_query_generator()
        self._retrievers = make_scorer_specs("distill.retriever", settings.retriever, context)
        self._collections = {
            name: CollectionSource(f"distill.collections.{name}", collection_settings, context, "train")
            for name, collection_settings in sorted(settings.collections.items())
            if collection_settings
        }
        self._evaluation_sets = make_evaluation_sources(sets, context)
        self._reads_curate_output = any(source.stage == "curate" for source in self._collections.values())
        self._test_collection_names = self._list_test_collections(sets)

    def _make_query_generator(self) -> LocalGeneratorSpec | EndpointSpec | None:
        settings = self._settings.query_generator
        if settings is None:
            return None
        if settings.is_endpoint:
            return EndpointSpec("distill.query_generator", GenerationApi(settings), self._cache_directory)
        return LocalGeneratorSpec("distill.query_generator", settings, self._context, self._cache_directory)

    def _list_test_collections(self, sets: Mapping[str, CollectionSettings]) -> list[str]:
        """Return the names of the collections for which `sets` has a generated test set."""
        names = set()
        for set_name, set_settings in sets.items():
            path = (set_settings.path or "").rstrip("/")
            if not path.startswith(GENERATED_TEST_PREFIX):
                continue
            name = path.removeprefix(GENERATED_TEST_PREFIX)
            if name not in self._collections:
                suggestion = format_suggestion(name, self._collections)
                raise UserError(f"evaluate.sets.{set_name}: distill has no collection '{name}'; {suggestion}")
            if not self._query_generator:
                raise UserError(f"evaluate.sets.{set_name}: {path} requires distill.query_generator")
            names.add(name)
        return sorted(names)

    def get_fingerprint_inputs(self) -> dict[str, object]:
        # Null means no teacher here. A single teacher is not in a list, as in stored fingerprints.
        members = [member.get_fingerprint_inputs() or "bm25" for member in self._teacher_members]
        inputs = self._settings.get_fingerprint_values() | {
            "collections": {name: source.get_fingerprint_inputs() for name, source in self._collections.items()},
            "teacher": members[0] if len(members) == 1 else (members or None),
            "retriever": [retriever.get_fingerprint_inputs() for retriever in self._retrievers],
            "evaluation": sorted(source.get_query_fingerprint() for source in self._evaluation_sets),
            "seed": self._context.seed,
            # These two do not affect the result.
            "store": None,
            "workers": None,
        }
        if self._query_generator:
            inputs["query_generator"] = self._query_generator.get_fingerprint_inputs()
            inputs["query_instruction"] = self._query_generator.settings.instruction
            inputs["test_collections"] = self._test_collection_names
        # A collection from curate has that stage's fingerprint already.
        if self._grouped_source_names is not None and not self._reads_curate_output:
            inputs["curate"] = self._context.get_upstream_fingerprint("curate", "distill")
        return inputs

    def check_inputs(self) -> None:
        for model in (*self._teacher_members, *self._retrievers, self._query_generator):
            if model and not isinstance(model, BM25Spec):
                model.validate()
        for source in (*self._collections.values(), *self._evaluation_sets):
            if not source.stage:
                _ = source.layout  # detecting the layout validates the files

    def list_model_checks(self) -> list[ModelCheck]:
        return list_tokenizer_checks([*self._teacher_members, *self._retrievers])

    def estimate_cost(self) -> list[str]:
        from rerank_ray.collections.loader import count_queries_and_documents

        list_size = self._settings.list_size
        lines = []
        total_pair_count = 0
        query_counts = {}  # by collection: real and generated
        for name, source in (self._collections | self._make_validation_sources()).items():
            assert isinstance(source.settings, SourceCollection)
            if source.stage and not self._context.is_published(source.stage):
                lines.append(f"{name}: {list_size} pairs for each of the queries that {source.stage} will make")
            else:
                query_count, document_count = count_queries_and_documents(source.layout, SUFFICIENT_QUERY_COUNT)
                generated_count = source.settings.count_queries_to_generate(
                    query_count, document_count, self._settings.has_generated_targets
                )
                if name in self._test_collection_names:
                    generated_count += self._settings.count_test_queries(source.settings)
                query_counts[source] = (query_count, generated_count)
                query_count += generated_count
                pair_count = query_count * list_size
                lines.append(f"{name}: {query_count:,} queries, at most {pair_count:,} pairs")
                lines += [f"{name}: {note}" for note in source.layout.notes]
                total_pair_count += pair_count
        if self._teacher_members and total_pair_count:
            subject = "Each member of the teacher" if len(self._teacher_members) > 1 else "The teacher"
            lines.append(
                f"{subject} would score at most {total_pair_count:,} of these pairs, less those that are in its store."
            )
        if self._settings.val_share and self._settings.validation_depth > list_size:
            lines.append(f"Each validation query adds up to {self._settings.validation_depth - list_size} more pairs.")
        return lines + self._estimate_requests(query_counts)

    def _estimate_requests(self, query_counts: Mapping[CollectionSource, tuple[int, int]]) -> list[str]:
        """`query_counts` has the real and generated queries of each collection whose files exist."""
        from rerank_ray.distill.query_prompts import make_instruction
        from rerank_ray.inference.endpoints.estimates import format_estimate, measure_workload

        settings = self._settings
        teachers = [member for member in self._teacher_members if isinstance(member, EndpointSpec)]
        generators = [self._query_generator] if isinstance(self._query_generator, EndpointSpec) else []
        if not (teachers or generators):
            return []
        instruction_bytes = len(make_instruction(0, settings.example_queries, None).encode())
        teacher_workloads = []
        generator_workloads = []
        for source, (real_count, generated_count) in query_counts.items():
            workload = measure_workload(source.layout, real_count + generated_count, settings.list_size)
            validation_count = settings.estimate_validation_count(workload.query_count)
            teacher_workloads += [
                workload._replace(query_count=workload.query_count - validation_count),
                workload._replace(query_count=validation_count, pairs_per_query=settings.validation_depth),
            ]
            generator_workloads.append(
                workload._replace(query_count=generated_count, pairs_per_query=1, query_bytes=instruction_bytes)
            )
        is_complete = all(source in query_counts for source in self._collections.values())
        return [format_estimate(generator, generator_workloads, is_complete) for generator in generators] + [
            format_estimate(teacher, teacher_workloads, is_complete) for teacher in teachers
        ]

    def _make_validation_sources(self) -> dict[str, CollectionSource]:
        """Return `dataset/val` for each collection that is `dataset/train`, whose queries are all for training.

        It is a separate collection, so that the passages of held-out groups are no candidates in training lists.
        """
        paths = {name: (source.settings.path or "").rstrip("/") for name, source in self._collections.items()}
        if "dataset/train" not in paths.values() or "dataset/val" in paths.values() or not self._settings.val_share:
            return {}
        context = self._context
        if context.is_published("curate") and not context.output.list_published_files("curate", "dataset/val/"):
            return {}
        sources = {}
        for name, source in self._collections.items():
            settings = source.settings
            assert isinstance(settings, SourceCollection)
            # These three files refer to the ids of `dataset/train`.
            if paths[name] == "dataset/train" and not (settings.queries or settings.qrels or settings.run):
                settings = dataclasses.replace(settings, path="dataset/val", made_queries=0)
                sources[f"{name} (val)"] = CollectionSource(source.recipe_key, settings, self._context, "train")
        return sources

    def check_cluster(self) -> None:
        from rerank_ray.runtime.resources import plan_workers

        plan_workers("distill.workers", self._settings.workers)
        for model in (*self._teacher_members, self._query_generator):
            if isinstance(model, EndpointSpec):
                model.check_first_use()

    def run(self, directories: StageDirectories) -> StageResult:
        from rerank_ray.distill.run import Distiller
        from rerank_ray.distill.split_assignment import list_curate_references, list_evaluation_references

        distiller = Distiller(
            settings=self._settings,
            teacher_members=self._teacher_members,
            retrievers=self._retrievers,
            query_generator=self._query_generator,
            test_collection_names=self._test_collection_names,
            score_cache_directory=self._cache_directory,
            directories=directories,
            seed=self._context.seed,
        )
        sources = self._collections | self._make_validation_sources()
        references = list_evaluation_references([source.layout for source in self._evaluation_sets])
        if self._grouped_source_names is not None or self._reads_curate_output:
            references += list_curate_references(self._context.output, self._grouped_source_names or ())
        files, summary = distiller.build_lists({name: source.layout for name, source in sources.items()}, references)
        return StageResult(files, dict(summary))

    def format_summary(self, summary: dict[str, Any]) -> str:
        distill_summary = cast(DistillSummary, summary)
        lines = []
        for name, counts in distill_summary["collections"].items():
            formatted_counts = ", ".join(f"{count:,} {description}" for description, count in counts.items())
            lines.append(f"{name}: {formatted_counts or 'no queries'}.")
        lines += [f"{name}: {note}" for name, notes in distill_summary.get("notes", {}).items() for note in notes]
        members = distill_summary.get("teacher_members", [])
        if generator := distill_summary.get("query_generator"):
            cost = generator["cost"]
            lines.append(
                f"{generator['name']} answered {cost['scored']:,} prompts for queries; "
                f"{cost['reused']:,} answers came from the store.{format_endpoint_usage(cost)}"
            )
        if len(members) > 1:
            lines += [format_teacher_cost(member["cost"], f"Teacher {member['name']}") for member in members]
        elif distill_summary["has_scores"]:
            lines.append(format_teacher_cost(members[0]["cost"] if members else distill_summary["teacher"]))
        return "\n".join(lines)
