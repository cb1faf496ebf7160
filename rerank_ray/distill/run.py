"""Run the distill stage on Ray: read, retrieve, sample candidates, score the uncached pairs, and write lists."""

import dataclasses
from collections import Counter
from collections.abc import Container, Mapping, Sequence

import numpy as np

from rerank_ray.collections.layout import Layout
from rerank_ray.collections.source import GENERATED_TEST_PREFIX
from rerank_ray.distill.collection_loading import TEST_SUFFIX, LoadedCollection, Origin, load_collections
from rerank_ray.distill.generated_test_set import write_test_set
from rerank_ray.distill.list_sampling import SampledCandidates, sample_lists
from rerank_ray.distill.list_writer import ListWriter, WrittenLists
from rerank_ray.distill.local_generator import LocalGeneratorSpec
from rerank_ray.distill.settings import DistillSettings
from rerank_ray.distill.split_assignment import QuerySplits, ReferenceQueries, assign_splits, make_test_reference
from rerank_ray.distill.summary import DistillSummary
from rerank_ray.distill.teacher import (
    MemberScores,
    score_candidates,
    sum_costs,
)
from rerank_ray.errors import UserError
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ScorerSpec
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.output_directory import StageDirectories


@dataclasses.dataclass(frozen=True)
class Distiller:
    settings: DistillSettings
    teacher_members: Sequence[ScorerSpec | EndpointSpec]
    retrievers: Sequence[ScorerSpec]
    query_generator: LocalGeneratorSpec | EndpointSpec | None
    test_collection_names: Container[str]  # those that get a generated test set
    score_cache_directory: str
    directories: StageDirectories
    seed: int

    @property
    def _worker_request(self) -> WorkerRequest:
        return WorkerRequest("distill.workers", self.settings.workers)

    def build_lists(
        self, layouts: Mapping[str, Layout], references: Sequence[ReferenceQueries]
    ) -> tuple[list[str], DistillSummary]:
        """Write `lists/`, with splits that agree with `references`, and the test sets. Return files and summary."""
        collections, generator_cost = load_collections(
            layouts,
            self.settings,
            self.query_generator,
            self.test_collection_names,
            self.seed,
            self.directories.scratch_directory,
            self._worker_request,
        )
        splits = self._assign_splits(collections, references)
        samples = {
            name: sample_lists(loaded, splits[name], self.retrievers, self.settings, self.seed, self._worker_request)
            for name, loaded in collections.items()
        }
        collection_counts = {name: self._count_unlisted(sample, splits[name]) for name, sample in samples.items()}
        sampled_counts = {name: int(sample.has_list.sum()) for name, sample in samples.items()}
        _check_has_lists(sampled_counts, collection_counts, "with at least two candidates")

        member_scores, member_costs = score_candidates(
            self.teacher_members,
            samples,
            self.score_cache_directory,
            self.directories.scratch_directory,
            self._worker_request,
        )
        training_names = [name for name, loaded in collections.items() if loaded.origin != Origin.TEST]
        test_names = [name for name in collections if name not in training_names]
        written = {}
        for index, name in enumerate(training_names + test_names):
            written[name] = self._write_lists(name, index, samples[name], member_scores[name], splits[name])
            collection_counts[name] = written[name].counts + collection_counts[name]
        accepted_counts = {name: len(written[name].query_indices) for name in training_names}
        _check_has_lists(accepted_counts, collection_counts, "whose list the teacher accepts")
        urls = [url for name in training_names for url in written[name].urls]
        for name in test_names:
            query_indices = written[name].query_indices
            _check_has_lists({name: len(query_indices)}, collection_counts, "for the test set")
            directory = f"{self.directories.staging_directory}/{GENERATED_TEST_PREFIX}{name.removesuffix(TEST_SUFFIX)}"
            urls += write_test_set(collections[name].collection, query_indices, directory)

        training_counts = {
            name: int((~splits[name].is_validation[written[name].query_indices]).sum()) for name in training_names
        }
        training_count = sum(training_counts.values())
        summary = DistillSummary(
            splits={"train": training_count, "val": sum(accepted_counts.values()) - training_count},
            generated_count=sum(
                count for name, count in training_counts.items() if collections[name].origin != Origin.REAL
            ),
            list_size=self.settings.list_size,
            validation_list_size=self.settings.validation_depth,
            collections={name: dict(counts) for name, counts in collection_counts.items()},
            notes={name: collections[name].collection.notes for name in training_names},
            teacher=sum_costs(member_costs),
            teacher_members=member_costs,
            has_labels=any(written[name].has_labels for name in training_names),
            has_scores=bool(self.teacher_members),
        )
        if generator_cost:
            summary["query_generator"] = generator_cost
        return [url.removeprefix(f"{self.directories.staging_directory}/") for url in urls], summary

    def _assign_splits(
        self, collections: Mapping[str, LoadedCollection], references: Sequence[ReferenceQueries]
    ) -> dict[str, QuerySplits]:
        """Test queries count as training queries here, since the teacher filters them by the same kind of list."""
        references = list(references)
        query_texts = {}
        splits = {}
        for name, loaded in collections.items():
            if loaded.origin == Origin.TEST:
                references.append(make_test_reference(loaded.collection.queries["text"]))
                no_queries = np.zeros(len(loaded.collection.queries), bool)
                splits[name] = QuerySplits(no_queries, no_queries, Counter())
            else:
                query_texts[name] = loaded.collection.query_texts
        generated_names = {name for name, loaded in collections.items() if loaded.origin != Origin.REAL}
        source_hashes = {
            name: loaded.collection.document_hashes[loaded.collection.qrels["document"].to_numpy()]  # a row per query
            for name, loaded in collections.items()
            if loaded.origin == Origin.WRITTEN
        }
        return splits | assign_splits(
            query_texts, generated_names, source_hashes, references, self.settings.val_share, self.seed
        )

    def _write_lists(
        self, name: str, index: int, sample: SampledCandidates, member_scores: MemberScores, splits: QuerySplits
    ) -> WrittenLists:
        origin = sample.loaded.origin
        return ListWriter(
            collection_name=name,
            collection=sample.loaded.collection,
            origin=origin,
            shards=sample.shards,
            member_scores=member_scores,
            is_validation=splits.is_validation,
            list_size=self.settings.list_size,
            directory=f"{self.directories.staging_directory}/lists",
            file_prefix=f"{index:02}" if origin == Origin.REAL else f"made-{index:02}",
        ).write_lists()

    def _count_unlisted(self, sample: SampledCandidates, splits: QuerySplits) -> Counter[str]:
        """Return the non-zero counts of what was dropped or moved before scoring, by reason."""
        is_unused = ~sample.has_list & ~splits.is_dropped
        counts = Counter(
            {
                "queries dropped for having under two candidates": int((is_unused & ~splits.is_validation).sum()),
                "validation queries dropped for having no positive or no other candidate": int(
                    (is_unused & splits.is_validation).sum()
                ),
            }
        )
        return counts + splits.counts + sample.loaded.collection.excluded_counts


def _check_has_lists(
    list_counts: Mapping[str, int], collection_counts: Mapping[str, Counter[str]], requirement: str
) -> None:
    if not any(list_counts.values()):
        details = "; ".join(f"{name}: {dict(collection_counts[name])}" for name in list_counts)
        raise UserError(f"distill found no query {requirement}. {details}")
