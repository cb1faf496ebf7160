"""Score pairs with a local model or an endpoint, except those whose scores are in the answer cache.

Stage summaries import this module at start-up, so Ray is imported inside the functions that need it.
"""

import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from rerank_ray.arrays import compute_offsets
from rerank_ray.inference.answer_cache import SCORE_FIELD, AnswerCache
from rerank_ray.inference.cost import TeacherCost
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.pairs import IndexedPairs, concatenate_pairs
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.pair_shards import write_score_column
from rerank_ray.storage.sharded_column import ShardedColumn

if TYPE_CHECKING:
    from rerank_ray.inference.cached_scoring import ShardedRequest

type ScoreRequest = tuple[IndexedPairs, np.ndarray, np.ndarray]  # pairs, hashes of all queries, hashes of all documents

MIN_PROBABILITY = 1e-7


def format_teacher_cost(cost: TeacherCost, teacher_name: str = "The teacher") -> str:
    text = f"{teacher_name} scored {cost['scored']:,} pairs"
    if cost["scored"]:
        pairs_per_second = cost["scored"] / cost["seconds"]
        truncated_fraction = cost["cut_short"] / cost["scored"]
        text += f" ({pairs_per_second:,.0f} a second, {truncated_fraction:.1%} truncated)"
    return f"{text}; {cost['reused']:,} scores came from the store.{format_endpoint_usage(cost)}"


def format_endpoint_usage(cost: TeacherCost) -> str:
    """Return sentences that each begin with a space, or "" for a local model."""
    if "requests" not in cost:
        return ""
    text = f" Requests: {cost['requests']:,}."
    if cost["tokens"]:
        text += f" Tokens: {cost['tokens']:,}."
    if cost["unusable"]:
        text += f" Unusable answers: {cost['unusable']:,}."
    if "rejection" in cost:
        text += f" One request got {cost['rejection']}"
    return text


def score_with_cache(
    model: ModelSpec | EndpointSpec,
    requests: Mapping[str, ShardedRequest],
    cache_directory: str,
    scratch_directory: str,
    progress_label: str,
    worker_request: WorkerRequest,
) -> tuple[dict[str, ShardedColumn], TeacherCost]:
    """Return a teacher's scores for each request, and the total cost. Only distinct, uncached pairs are scored.

    A score is NaN if an endpoint's answer is unusable. An endpoint has its own cache directory, and its pairs pass
    through the driver, so that the number of requests is known before the first is sent.
    """
    from rerank_ray.inference.cached_scoring import score_locally

    directory = f"{scratch_directory}/{uuid.uuid4().hex}"
    if not isinstance(model, EndpointSpec):
        cache = AnswerCache(cache_directory, model.get_fingerprint_inputs(), model.settings.name, SCORE_FIELD)
        return score_locally(model, requests, cache, directory, progress_label, worker_request)
    loaded_requests = {
        name: (pairs.read_all(), query_hashes, document_hashes)
        for name, (pairs, query_hashes, document_hashes) in requests.items()
    }
    answers, cost = model.request_answers(*_merge_requests(loaded_requests), progress_label)
    scores = answers.to_numpy(zero_copy_only=False)
    if model.kind == "rerank_api":
        scores = convert_probabilities_to_logits(scores)
    score_columns = {
        name: write_score_column(request_scores, requests[name][0].shards, f"{directory}/{index}")
        for index, (name, request_scores) in enumerate(_split_by_request(scores, loaded_requests).items())
    }
    return score_columns, cost


def score_with_endpoint(
    endpoint: EndpointSpec, requests: Mapping[str, ScoreRequest], progress_label: str
) -> tuple[dict[str, np.ndarray], TeacherCost]:
    """Return the endpoint's own scores for each request, NaN where unusable, and the total cost."""
    answers, cost = endpoint.request_answers(*_merge_requests(requests), progress_label)
    return _split_by_request(answers.to_numpy(zero_copy_only=False), requests), cost


def convert_probabilities_to_logits(scores: np.ndarray) -> np.ndarray:
    """Undo the sigmoid that most rerank APIs apply, if all `scores` are from 0 to 1. Margins and losses need logits."""
    if ((scores < 0) | (scores > 1)).any():
        return scores
    probabilities = scores.astype(np.float64)
    return np.log((probabilities + MIN_PROBABILITY) / (1 - probabilities + MIN_PROBABILITY)).astype(np.float32)


def _merge_requests(requests: Mapping[str, ScoreRequest]) -> tuple[IndexedPairs, np.ndarray]:
    """Return the pairs of all requests, and their cache keys."""
    keys = [
        np.stack([query_hashes[pairs.query_rows], document_hashes[pairs.document_rows]], axis=1)
        for pairs, query_hashes, document_hashes in requests.values()
    ]
    return concatenate_pairs([pairs for pairs, _, _ in requests.values()]), np.concatenate(keys)


def _split_by_request(scores: np.ndarray, requests: Mapping[str, ScoreRequest]) -> dict[str, np.ndarray]:
    offsets = compute_offsets([len(pairs.query_rows) for pairs, _, _ in requests.values()])
    return dict(zip(requests, np.split(scores, offsets[1:-1]), strict=True))
