"""Dense retrieval by the cosine similarity of embeddings."""

import uuid

import numpy as np
import ray

from rerank_ray.errors import UserError
from rerank_ray.inference.embedding import embed_texts
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.retrieval.approximate import MIN_DOCUMENT_COUNT, MIN_QUERY_COUNT, ClusterIndex
from rerank_ray.retrieval.exact import search_exactly
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.sharded_column import ShardedColumn

_QUERY_REQUEST = ("", "query")
_PASSAGE_REQUEST = ("", "passage")


class DenseRetriever:
    """A `Retriever` whose index is the embeddings of the corpus."""

    def __init__(
        self, model: ModelSpec, corpus: ShardedColumn, id_ranks: np.ndarray, scratch_directory: str, label: str
    ) -> None:
        if model.kind != "embedding":
            raise UserError(
                f"{model.recipe_key}: a retriever is `bm25` or an embedding model, and {model.settings.name} is neither"
            )
        self.name = model.settings.name
        self._model = model
        self._corpus = corpus
        self._id_ranks = id_ranks
        self._scratch_directory = scratch_directory
        self._label = label
        self._corpus_vectors: ShardedColumn | None = None
        self._index: ClusterIndex | None = None

    def search(
        self, query_texts: ShardedColumn, query_indices: np.ndarray, depth: int, worker_request: WorkerRequest
    ) -> ray.ObjectRef:
        vectors = self._embed_with_corpus({_QUERY_REQUEST: (query_texts, query_indices)}, worker_request)
        query_vectors = vectors[_QUERY_REQUEST]
        corpus_vectors = vectors[_PASSAGE_REQUEST]
        is_large = len(query_vectors) >= MIN_QUERY_COUNT and len(corpus_vectors) >= MIN_DOCUMENT_COUNT
        if not (self._model.uses_approximate_index and is_large):
            query_rows = np.arange(len(query_vectors))
            return search_exactly(query_vectors, query_rows, corpus_vectors, self._id_ranks, depth, self._label)
        if self._index is None:
            self._index = ClusterIndex.build(corpus_vectors, self._make_directory_url(), self._label)
        probe_count = self._index.choose_probe_count(query_vectors, self._id_ranks, depth, self._label)
        return self._index.search(query_vectors, probe_count, self._id_ranks, depth, self._label)

    def _make_directory_url(self) -> str:
        return f"{self._scratch_directory}/{uuid.uuid4().hex}"

    def _embed_with_corpus(
        self, requests: dict[tuple[str, str], tuple[ShardedColumn, np.ndarray]], worker_request: WorkerRequest
    ) -> dict[tuple[str, str], ShardedColumn]:
        """Return the vectors of `requests` and of the corpus. The first call embeds both in one worker pool."""
        if self._corpus_vectors is None:
            requests = requests | {_PASSAGE_REQUEST: (self._corpus, np.arange(len(self._corpus)))}
        output_directory = self._make_directory_url()
        results = embed_texts(self._model, requests, output_directory, f"{self._label}, embedding", worker_request)
        vectors = {key: result.vectors for key, result in results.items()}
        if self._corpus_vectors is None:
            self._corpus_vectors = vectors[_PASSAGE_REQUEST]
        return vectors | {_PASSAGE_REQUEST: self._corpus_vectors}
