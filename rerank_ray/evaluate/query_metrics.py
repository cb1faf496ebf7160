"""`evaluation/queries/SET.parquet`: each system's metrics on each query, from which separate runs can be paired."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import xxhash

from rerank_ray.formats.parquet import write_parquet_tables
from rerank_ray.storage import filesystem

if TYPE_CHECKING:  # it imports Ray
    from rerank_ray.evaluate.evaluator import PerQueryMetrics, RankingEvaluator

DIRECTORY = "queries"


def write_query_metrics(part_urls: Sequence[str], url: str) -> None:
    """Concatenate Arrow files of `build_query_metrics`."""
    write_parquet_tables(url, filesystem.read_arrow(part_urls[0]).schema, map(filesystem.read_arrow, part_urls))


def build_query_metrics(
    evaluator: RankingEvaluator, metrics_by_system: Mapping[str, PerQueryMetrics], is_seen_query: np.ndarray
) -> pa.Table:
    """Return a row for each system and evaluated query. `is_seen_query` marks the queries that were trained on."""
    queries = evaluator.candidates.collection.queries.take(evaluator.query_indices)
    query_columns = {
        "query_id": queries["id"],
        "query": queries["text"],
        "judgments": [compute_judgment_digest(grades) for grades in evaluator.qrels.values()],
        "seen_in_training": is_seen_query[evaluator.query_indices],
    }
    tables = [
        pa.table({"system": pa.repeat(system, len(queries)), **query_columns, **metrics})
        for system, metrics in metrics_by_system.items()
    ]
    return pa.concat_tables(tables)


def compute_judgment_digest(grades: Mapping[str, int]) -> str:
    """Return a digest of one query's grades by document id. Judged negatives affect no metric, so they are omitted."""
    positives = sorted((document_id, grade) for document_id, grade in grades.items() if grade > 0)
    return xxhash.xxh3_64_hexdigest(json.dumps(positives).encode())
