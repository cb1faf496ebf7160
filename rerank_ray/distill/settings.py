"""The `distill` section."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

from rerank_ray.formats.settings import MAX_CANDIDATES_PER_QUERY, CollectionSettings
from rerank_ray.inference.settings import ModelSettings, RetrieverSettings
from rerank_ray.settings import AUTO, REQUIRED, Section, setting

SUFFICIENT_QUERY_COUNT = 500  # a collection with fewer real queries gets generated ones too
GENERATED_QUERY_COUNT = 4000
MAX_GENERATED_PER_DOCUMENT = 8
MAX_VALIDATION_DEPTH = 30
# For `val_share: auto`.
VALIDATION_QUERY_COUNT = 100
MIN_VAL_SHARE = 0.02
MAX_VAL_SHARE = 0.2


def compute_auto_val_share(query_count: int) -> float:
    return min(max(VALIDATION_QUERY_COUNT / max(query_count, 1), MIN_VAL_SHARE), MAX_VAL_SHARE)


@dataclasses.dataclass(kw_only=True)
class SourceCollection(CollectionSettings):
    made_queries: int | None = setting(
        None, "Queries to generate from the documents. Default: some, if [real ones are few](distillation.md).", low=0
    )

    def count_queries_to_generate(self, query_count: int, document_count: int, has_targets: bool) -> int:
        """Return `made_queries`, or its default. `has_targets` is whether such queries would get scores or labels."""
        if self.made_queries is not None:
            return self.made_queries
        if query_count and (query_count >= SUFFICIENT_QUERY_COUNT or self.max_queries or not has_targets):
            return 0
        generated_count = min(GENERATED_QUERY_COUNT, MAX_GENERATED_PER_DOCUMENT * document_count)
        if not query_count:
            generated_count = max(generated_count, document_count)
        return min(generated_count, self.max_queries or generated_count)


@dataclasses.dataclass(kw_only=True)
class DistillSettings(Section):
    collections: dict[str, SourceCollection | None] = setting(
        REQUIRED, "The collections, by name; `null` excludes one."
    )
    teacher: list[ModelSettings] | None = setting(
        REQUIRED, "What orders the lists: a model, `bm25`, or a list of them as an ensemble; `null` for labels alone."
    )
    retriever: list[RetrieverSettings] = setting(
        list, "`bm25`, an embedding model, or a list to fuse. Default: a collection's own candidates, else `bm25`."
    )
    query_generator: ModelSettings | None = setting(
        None,
        "A `chat_api` endpoint or a local instruction model that [writes](distillation.md#model-written-queries) "
        "the generated queries. Default: they are extracted from the documents.",
        omit_default=True,
    )
    example_queries: list[str] = setting(
        list, "Real queries whose style `query_generator` imitates; each prompt has three.", omit_default=True
    )
    test_queries: int = setting(
        300,
        "The queries to write for each `generated_test/COLLECTION` under `evaluate.sets`.",
        low=1,
        omit_default=True,
    )
    depth: int = setting(100, "Candidates retrieved for each query.", low=2, high=MAX_CANDIDATES_PER_QUERY)
    list_size: int = setting(
        20, "Candidates per query that the teacher scores, known positives included.", low=2, high=1000
    )
    val_share: float | int | str = setting(
        AUTO, "The fraction of queries held out for [validation](distillation.md#validation).", low=0, high=0.5
    )
    store: str | None = setting(None, "Where scores and queries are cached. Default: `teacher_scores/` in the output.")
    workers: int | None = setting(None, "Default: one per GPU that the cluster can grow to, else one per CPU.", low=1)

    def __post_init__(self) -> None:
        with suppress(ValueError):  # OmegaConf does not convert values of a union type
            self.val_share = float(self.val_share)

    @property
    def validation_depth(self) -> int:
        return min(self.depth, MAX_VALIDATION_DEPTH)

    @property
    def has_generated_targets(self) -> bool:
        """Whether the lists of generated queries have something to learn: scores, or the source passage as a label."""
        return bool(self.teacher or self.query_generator)

    def estimate_validation_count(self, query_count: int) -> int:
        val_share = compute_auto_val_share(query_count) if self.val_share == AUTO else float(self.val_share)
        return round(val_share * query_count)

    def count_test_queries(self, collection: SourceCollection) -> int:
        return min(self.test_queries, collection.max_queries or self.test_queries)

    def iter_validation_errors(self) -> Iterator[str]:
        if not any(self.collections.values()):
            yield "collections is empty"
        if self.list_size > self.depth:
            yield f"list_size must not exceed depth, but list_size is {self.list_size} and depth is {self.depth}"
        if self.teacher == []:
            yield "teacher is an empty list; name a model, or write `teacher: null` for labels alone"
        if any(model.name == "trained" for model in (*(self.teacher or ()), *self.retriever)):
            yield "`trained` is the output of a later stage, so it cannot be the teacher or a retriever"
        generator = self.query_generator
        if generator and (generator.kind not in (None, "chat_api") or generator.is_bm25 or generator.name == "trained"):
            yield "query_generator must be an endpoint with `kind: chat_api`, or an instruction model without a `kind`"
        if self.example_queries and not generator:
            yield "example_queries requires query_generator"
