"""Score every set's candidates with each local model and each endpoint."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rerank_ray.errors import UserError
from rerank_ray.evaluate.candidates import CandidateSet, make_score_request
from rerank_ray.evaluate.latency import make_latency_task, select_depths
from rerank_ray.evaluate.summary_types import UnscoredCounts
from rerank_ray.inference.cost import TeacherCost
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.score_cache import score_with_endpoint
from rerank_ray.inference.scoring import ScoringResult, score_pairs
from rerank_ray.runtime.stage import compute_fingerprint
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.pair_shards import write_score_column


class EndpointOutputs(NamedTuple):
    candidates_by_set: dict[str, CandidateSet]  # only the queries that every endpoint scored completely
    results: dict[str, dict[str, ScoringResult]]  # by system name, then by set name
    unscored_counts: dict[str, dict[str, UnscoredCounts]]  # by set name, then by system name
    costs: dict[str, TeacherCost]  # by recipe key


def score_with_models(
    candidates_by_set: Mapping[str, CandidateSet],
    models: Mapping[str, ModelSpec],
    latency_query_count: int | None,
    scratch_directory: str,
    worker_request: WorkerRequest,
) -> dict[str, dict[str, ScoringResult]]:
    """Return each model's output by system name, then by set name. `extra_value` has the latency by depth."""
    pairs_by_set = {}
    latency_tasks = {}
    for set_name, candidates in candidates_by_set.items():
        pairs_by_set[set_name] = candidates.pairs
        if latency_query_count != 0 and (depths := select_depths(candidates.statistics.max_rank)):
            latency_tasks[set_name] = make_latency_task(candidates.pairs, depths, latency_query_count)

    outputs_by_system = {}
    outputs_by_fingerprint = {}
    for system, model in models.items():
        fingerprint = compute_fingerprint(model.get_fingerprint_inputs())
        if fingerprint not in outputs_by_fingerprint:  # `evaluate.models` may list the `base` model again
            outputs_by_fingerprint[fingerprint] = score_pairs(
                model, pairs_by_set, latency_tasks, f"{scratch_directory}/models/{system}", system, worker_request
            )
        outputs_by_system[system] = outputs_by_fingerprint[fingerprint]
    return outputs_by_system


def score_with_endpoints(
    candidates_by_set: Mapping[str, CandidateSet], endpoints: Mapping[str, EndpointSpec]
) -> EndpointOutputs:
    """Score the candidates, and exclude each query with an unusable answer, so that all systems remain comparable.

    Latency is not measured, since its repeated requests would cost money. The pairs pass through the driver, so that
    the number of requests is known before the first is sent.
    """
    outputs = EndpointOutputs(
        dict(candidates_by_set), {system: {} for system in endpoints}, {name: {} for name in candidates_by_set}, {}
    )
    if not endpoints:
        return outputs
    pairs_by_set = {name: candidates.pairs.read_all() for name, candidates in candidates_by_set.items()}
    requests = {
        name: make_score_request(candidates_by_set[name].collection, pairs.query_rows, pairs.document_rows)
        for name, pairs in pairs_by_set.items()
    }
    scores_by_system = {}
    for system, endpoint in endpoints.items():
        scores_by_system[system], outputs.costs[endpoint.recipe_key] = score_with_endpoint(endpoint, requests, system)

    for set_name, candidates in candidates_by_set.items():
        hit_queries = pairs_by_set[set_name].query_rows
        is_kept = np.ones(len(hit_queries), bool)
        for system, endpoint in endpoints.items():
            is_unscored = np.isnan(scores_by_system[system][set_name])
            if not is_unscored.any():
                continue
            unscored_queries = np.unique(hit_queries[is_unscored])
            counts = UnscoredCounts(candidates=int(is_unscored.sum()), queries=len(unscored_queries))
            outputs.unscored_counts[set_name][system] = counts
            is_kept &= ~np.isin(hit_queries, unscored_queries)
            if not is_kept.any():
                rejection = outputs.costs[endpoint.recipe_key].get("rejection")
                raise UserError(
                    f"{endpoint.recipe_key}: every query of the set {set_name} has a candidate without a usable "
                    "answer. Lower `max_characters`, or change `request_options`."
                    + (f" One request got {rejection}" if rejection else "")
                )
        kept_candidates = outputs.candidates_by_set[set_name] = candidates.exclude_queries(
            np.unique(hit_queries[~is_kept]), "queries that an endpoint did not score completely"
        )
        for system, endpoint in endpoints.items():
            scores = scores_by_system[system][set_name][is_kept]
            cost = outputs.costs[endpoint.recipe_key]
            sent_count = max(cost["scored"], 1)
            outputs.results[system][set_name] = ScoringResult(
                scores=write_score_column(
                    scores, kept_candidates.shards, f"{candidates.scratch_directory}/scores/{system}"
                ),
                # Extrapolated to the cached pairs, so that the throughput is that of the endpoint.
                elapsed_seconds=cost["seconds"] / sent_count * len(scores),
                truncated_fraction=cost["cut_short"] / sent_count,
            )
    return outputs
