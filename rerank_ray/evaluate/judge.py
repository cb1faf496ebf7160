"""Grade the unjudged passages in each system's top ten with a language model, and evaluate on the extended qrels."""

import dataclasses
import heapq
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.collections.collection import encode_pair_keys, look_up_pair_values
from rerank_ray.collections.document_reader import get_document_id
from rerank_ray.collections.source import CollectionSource
from rerank_ray.evaluate.candidates import Candidates, Run, make_score_request
from rerank_ray.evaluate.evaluator import RankingEvaluator, average_sums, compare_systems
from rerank_ray.evaluate.settings import BASELINE
from rerank_ray.evaluate.shard_evaluation import ScoredSet, merge_totals
from rerank_ray.evaluate.summary_types import JudgeAgreement, JudgeResults
from rerank_ray.evaluate.systems import Systems
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.inference.cost import TeacherCost
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.prompts import MIN_RELEVANT_GRADE
from rerank_ray.inference.score_cache import score_with_endpoint
from rerank_ray.runtime import parallel
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.minhash import combine_hashes

POOL_DEPTH = 10
METRICS = ("ndcg_at_10", "mrr_at_10")  # deeper metrics would count unjudged passages again
MAX_AGREEMENT_PAIRS_PER_CLASS = 250


class Pool(NamedTuple):
    pairs: pa.Table  # query, document, label (NaN if unjudged): what the judge grades
    unknown_count: int  # unjudged documents in the top ten of the baseline's run that are not in the corpus


def count_max_pairs_per_query(systems: Systems, depth: int) -> int:
    """Return the largest possible pool of one query."""
    ranking_count = 1 + len(systems.rerankers) + bool(systems.primary)  # with the first stage and the blend
    return min(POOL_DEPTH * ranking_count, depth) + (POOL_DEPTH if systems.baseline_run_url else 0)


def evaluate_with_judge(
    judge: EndpointSpec,
    sources: Mapping[str, CollectionSource],
    scored_sets: Mapping[str, ScoredSet],
    systems: Systems,
    output_directory: str,
) -> tuple[dict[str, JudgeResults], TeacherCost]:
    """Write the grades of each set that has a query to rank, and return its results."""
    evaluators = {}
    scores_by_set = {}
    for name, scored_set in scored_sets.items():
        candidates, scores_by_set[name] = _collect_top_hits(scored_set)
        evaluators[name] = _make_evaluator(candidates, sources[name])
    pools = {name: build_pool(evaluator, scores_by_set[name]) for name, evaluator in evaluators.items()}
    requests = {
        name: make_score_request(
            evaluators[name].candidates.collection, pool.pairs["query"].to_numpy(), pool.pairs["document"].to_numpy()
        )
        for name, pool in pools.items()
    }
    grades_by_set, cost = score_with_endpoint(judge, requests, "judge")

    results = {}
    for name, evaluator in evaluators.items():
        if not evaluator.qrels:
            continue
        grades = _merge_passage_grades(evaluator, pools[name].pairs, grades_by_set[name])
        _write_grades(evaluator, grades, f"{output_directory}/{name}.parquet")
        is_unjudged = np.isnan(grades["label"].to_numpy())
        is_graded = ~np.isnan(grades["grade"].to_numpy())
        is_relevant = grades["grade"].to_numpy() >= MIN_RELEVANT_GRADE
        extended_evaluator = _add_positives(evaluator, grades.filter(is_unjudged & is_relevant))
        per_query_metrics = {
            system: extended_evaluator.evaluate_scores(scores) for system, scores in scores_by_set[name].items()
        }
        if (baseline_run := evaluator.candidates.baseline_run) is not None:
            per_query_metrics[BASELINE] = extended_evaluator.evaluate_run(baseline_run)
        has_both = is_graded & ~is_unjudged
        results[name] = JudgeResults(
            model=judge.settings.name,
            graded=int((is_unjudged & is_graded).sum()),
            relevant=int((is_unjudged & is_relevant).sum()),
            ungraded=int((is_unjudged & ~is_graded).sum()) + pools[name].unknown_count,
            agreement=compute_agreement(grades["label"].to_numpy()[has_both] > 0, is_relevant[has_both]),
            judgment_source=_describe_judgments(sources[name]),
            results={
                system: average_sums({metric: float(metrics[metric].sum()) for metric in METRICS}, len(evaluator.qrels))
                for system, metrics in per_query_metrics.items()
            },
            comparisons=compare_systems(
                {system: metrics[METRICS[0]] for system, metrics in per_query_metrics.items()}, systems
            ),
        )
    return results, cost


def _collect_top_hits(scored_set: ScoredSet) -> tuple[Candidates, dict[str, np.ndarray]]:
    """Return the hits that are in any system's top ten, which are all that `METRICS` depend on, and their scores."""
    source = scored_set.candidates
    results = parallel.map_in_tasks(_select_top_hits, range(len(source.shards)), ray.put(scored_set))
    hit_tables, shard_scores, runs = zip(*results, strict=True)
    baseline_run = (
        {query_id: scores for run in runs for query_id, scores in run.items()} if source.baseline_urls else None
    )
    hits = pa.concat_tables(hit_tables)
    candidates = Candidates(source.collection, source.id_ranks, hits, source.evaluated_query_indices, baseline_run)
    return candidates, merge_totals(shard_scores)


def _select_top_hits(shard_index: int, scored_set: ScoredSet) -> tuple[pa.Table, dict[str, np.ndarray], Run]:
    candidates, scores_by_system = scored_set.read_shard(shard_index)
    is_top = np.isin(encode_pair_keys(candidates.hits), _find_top_keys(RankingEvaluator(candidates), scores_by_system))
    top_run = {
        query_id: dict(heapq.nlargest(POOL_DEPTH, scores.items(), key=lambda item: item[::-1]))
        for query_id, scores in (candidates.baseline_run or {}).items()
    }
    top_scores = {system: scores[is_top] for system, scores in scores_by_system.items()}
    return candidates.hits.filter(is_top), top_scores, top_run


def _find_top_keys(evaluator: RankingEvaluator, scores_by_system: Mapping[str, np.ndarray]) -> np.ndarray:
    top_hits = [
        evaluator.rank_hits(scores).filter(pc.field("rank") <= POOL_DEPTH) for scores in scores_by_system.values()
    ]
    return np.unique(np.concatenate([encode_pair_keys(hits) for hits in top_hits]))


def _is_click_log(source: CollectionSource) -> bool:
    return any(task.table_kind == "click_lists" for task in source.layout.read_tasks)


def _describe_judgments(source: CollectionSource) -> str:
    if source.stage == "distill":
        return "the source passages of the model-written queries"
    return "the clicks" if _is_click_log(source) else "the set's own judgments"


def _make_evaluator(candidates: Candidates, source: CollectionSource) -> RankingEvaluator:
    """A result that was not clicked is unjudged, since the user may not have read it."""
    qrels = candidates.collection.qrels
    return _replace_qrels(candidates, qrels.filter(pc.field("score") > 0) if _is_click_log(source) else qrels)


def _replace_qrels(candidates: Candidates, qrels: pa.Table) -> RankingEvaluator:
    collection = dataclasses.replace(candidates.collection, qrels=qrels)
    return RankingEvaluator(dataclasses.replace(candidates, collection=collection))


def build_pool(evaluator: RankingEvaluator, scores_by_system: Mapping[str, np.ndarray]) -> Pool:
    """Return the unjudged pairs in any system's top ten, and a sample of the judged ones to measure agreement on."""
    collection = evaluator.candidates.collection
    pair_keys = _find_top_keys(evaluator, scores_by_system)
    run_pairs, unknown_count = _find_top_run_pairs(evaluator)
    # If the qrels judge documents, one that only the run has is represented by its first passage.
    pooled_document_keys = encode_pair_keys(evaluator.map_to_judged_documents(_decode_pair_keys(pair_keys)))
    pairs = _decode_pair_keys(np.union1d(pair_keys, np.setdiff1d(encode_pair_keys(run_pairs), pooled_document_keys)))
    pairs = pairs.filter(np.isin(pairs["query"].to_numpy(), evaluator.query_indices))

    labels = look_up_pair_values(collection.qrels, "score", evaluator.map_to_judged_documents(pairs)).astype(float)
    # A sample by text hash stays nearly the same when a system changes, so its grades are cached.
    query_hashes = hash_texts(collection.queries["text"])[pairs["query"].to_numpy()]
    order = np.argsort(combine_hashes(query_hashes, collection.document_hashes[pairs["document"].to_numpy()]))
    is_selected = np.isnan(labels)
    for is_in_class in (labels > 0, labels <= 0):
        is_selected[order[is_in_class[order]][:MAX_AGREEMENT_PAIRS_PER_CLASS]] = True
    return Pool(pairs.append_column("label", pa.array(labels)).filter(is_selected), unknown_count)


def compute_agreement(is_positive: np.ndarray, is_graded_relevant: np.ndarray) -> JudgeAgreement:
    kappa = None
    if is_positive.any() and not is_positive.all():
        from sklearn.metrics import cohen_kappa_score

        kappa = float(cohen_kappa_score(is_positive, is_graded_relevant))
    return JudgeAgreement(
        positives=int(is_positive.sum()),
        confirmed_positives=int((is_positive & is_graded_relevant).sum()),
        negatives=int((~is_positive).sum()),
        confirmed_negatives=int((~is_positive & ~is_graded_relevant).sum()),
        kappa=kappa,
    )


def _decode_pair_keys(pair_keys: np.ndarray) -> pa.Table:
    return pa.table({"query": pair_keys >> 32, "document": pair_keys & 0xFFFFFFFF})


def _merge_passage_grades(evaluator: RankingEvaluator, pairs: pa.Table, grades: np.ndarray) -> pa.Table:
    """Return `query`, `document`, `label` and `grade`. If the qrels judge documents, each has its best grade."""
    pairs = evaluator.map_to_judged_documents(pairs).append_column("grade", pa.array(grades))
    order = np.argsort(-grades, kind="stable")  # NaN sorts last
    _, best_indices = np.unique(encode_pair_keys(pairs)[order], return_index=True)
    return pairs.take(order[best_indices])


def _write_grades(evaluator: RankingEvaluator, grades: pa.Table, url: str) -> None:
    columns = {
        "query_id": evaluator.candidates.collection.queries["id"].take(grades["query"]),
        "document_id": pa.array(evaluator.get_document_ids(grades["document"]), TEXT),
        "model_grade": pa.array(grades["grade"].to_numpy(), from_pandas=True),  # `from_pandas` converts NaN to null
        "judgment": pa.array(grades["label"].to_numpy(), from_pandas=True),
    }
    write_parquet(url, pa.table(columns))


def _add_positives(evaluator: RankingEvaluator, pairs: pa.Table) -> RankingEvaluator:
    """Return an evaluator for which `pairs` have the set's lowest positive grade, since the scales differ."""
    qrels = evaluator.candidates.collection.qrels
    grade = pc.min(qrels.filter(pc.field("score") > 0)["score"]).as_py() or 1
    columns = {
        "query": pairs["query"],
        "document": pairs["document"],
        "document_id": pa.array(evaluator.get_document_ids(pairs["document"]), TEXT),
        "score": np.full(len(pairs), grade),
    }
    qrels = pa.concat_tables([qrels, pa.table(columns).cast(qrels.schema)]).sort_by("query")
    return _replace_qrels(evaluator.candidates, qrels)


def _find_top_run_pairs(evaluator: RankingEvaluator) -> tuple[pa.Table, int]:
    """Return the top ten of the baseline's run file as indices, and how many of its ids are not in the corpus."""
    collection = evaluator.candidates.collection
    query_ids = []
    document_ids: list[str] = []
    for query_id, scores in (evaluator.candidates.baseline_run or {}).items():
        query_ids += [query_id] * len(scores)
        document_ids += scores
    corpus_ids = collection.document_ids
    if collection.has_document_level_qrels:
        corpus_ids = pa.array(map(get_document_id, corpus_ids.to_pylist()), TEXT)
    queries = pc.index_in(pa.array(query_ids, TEXT), collection.queries["id"].combine_chunks())
    documents = pc.index_in(pa.array(document_ids, TEXT), corpus_ids)
    pairs = pa.table({"query": queries.cast(pa.int64()), "document": documents.cast(pa.int64())})
    return pairs.drop_null(), documents.null_count
