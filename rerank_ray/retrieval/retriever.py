"""The interface of a first-stage retriever."""

from typing import Protocol

import numpy as np
import ray

from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.sharded_column import ShardedColumn


class Retriever(Protocol):
    """Searches one corpus. `worker_request` sizes the worker pool of a retriever that runs a model."""

    name: str  # shown to users as the first stage

    def search(
        self, query_texts: ShardedColumn, query_indices: np.ndarray, depth: int, worker_request: WorkerRequest
    ) -> ray.ObjectRef:
        """Return a reference to the `Hits` of `query_indices`, and build the index on the first call."""
