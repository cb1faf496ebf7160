"""Load each collection, with its own queries and with generated ones."""

import enum
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from rerank_ray.collections.collection import Collection
from rerank_ray.collections.layout import Layout
from rerank_ray.collections.loader import load_collection
from rerank_ray.distill.generated_test_set import hold_out_documents
from rerank_ray.distill.local_generator import LocalGeneratorSpec
from rerank_ray.distill.query_generation import generate_queries
from rerank_ray.distill.query_writing import QueryRequest, write_queries
from rerank_ray.distill.settings import MAX_GENERATED_PER_DOCUMENT, DistillSettings, SourceCollection
from rerank_ray.distill.summary import MemberCost
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.retrieval.searcher import Searcher
from rerank_ray.runtime.worker_request import WorkerRequest

TEST_SUFFIX = " (test)"


class Origin(enum.Enum):
    """Where a collection's queries come from."""

    REAL = enum.auto()
    EXTRACTED = enum.auto()  # from the documents' sentences
    WRITTEN = enum.auto()  # by the query generator
    TEST = enum.auto()  # by the query generator, from held-out documents


class LoadedCollection(NamedTuple):
    collection: Collection
    searcher: Searcher
    settings: SourceCollection
    origin: Origin = Origin.REAL
    excluded_documents: np.ndarray | None = None  # as in `GeneratedQueries`
    is_held_out: np.ndarray | None = None  # a mask of the documents that are in no list


def load_collections(
    layouts: Mapping[str, Layout],
    distill: DistillSettings,
    query_generator: LocalGeneratorSpec | EndpointSpec | None,
    test_collection_names: Container[str],
    seed: int,
    scratch_root: str,
    worker_request: WorkerRequest,
) -> tuple[dict[str, LoadedCollection], MemberCost | None]:
    """Return the collections, with generated queries under "NAME (made)" and "NAME (test)", and their cost."""
    collections: dict[str, LoadedCollection] = {}
    requests: dict[str, QueryRequest] = {}
    for name, layout in layouts.items():
        settings = layout.settings
        assert isinstance(settings, SourceCollection)
        scratch_directory = f"{scratch_root}/{name}"
        # If the collection has qrels, they determine which queries belong to the split.
        collection = load_collection(layout, scratch_directory, f"{name}, reading", judged_only=None)
        searcher = Searcher(collection, settings.language, scratch_directory, name, evaluating=False)
        loaded = LoadedCollection(collection, searcher, settings)
        generated_count = settings.count_queries_to_generate(
            len(collection.queries), len(collection.documents), distill.has_generated_targets
        )
        if len(collection.queries) or not generated_count:
            collections[name] = loaded

        made_name = f"{name} (made)"
        is_held_out = np.zeros(len(collection.documents), bool)
        if name in test_collection_names:
            test_count = distill.count_test_queries(settings)
            is_held_out = hold_out_documents(collection, test_count, seed, name)
            test_count = min(test_count, MAX_GENERATED_PER_DOCUMENT * int(is_held_out.sum()))
            collections[name + TEST_SUFFIX] = loaded._replace(origin=Origin.TEST)
            requests[name + TEST_SUFFIX] = QueryRequest(collection, np.flatnonzero(is_held_out), test_count)
        if generated_count and query_generator:
            collections[made_name] = loaded._replace(origin=Origin.WRITTEN, is_held_out=is_held_out)
            requests[made_name] = QueryRequest(collection, np.flatnonzero(~is_held_out), generated_count)
        elif generated_count:
            generated, excluded = generate_queries(collection, generated_count, seed, scratch_directory, name)
            collections[made_name] = LoadedCollection(generated, searcher, settings, Origin.EXTRACTED, excluded)

    if not (query_generator and requests):
        return collections, None
    written_collections, cost = write_queries(
        query_generator, requests, distill.example_queries, seed, scratch_root, worker_request
    )
    for name, collection in written_collections.items():
        collections[name] = collections[name]._replace(collection=collection)
    return collections, MemberCost(name=query_generator.settings.name, cost=cost)
