"""Hold out documents, and write the queries that were generated from them as an evaluation set."""

import numpy as np
import pyarrow as pa

from rerank_ray.collections.collection import Collection
from rerank_ray.errors import UserError
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem
from rerank_ray.text.minhash import combine_hashes

MAX_HELD_OUT_FRACTION = 0.2
MIN_FILE_COUNT = 50  # with fewer files, passages are held out one by one


def hold_out_documents(collection: Collection, query_count: int, seed: int, collection_name: str) -> np.ndarray:
    """Return a mask of about one passage per test query, but at most a fifth. Equal texts are on the same side."""
    hashes = collection.document_hashes
    group_hashes = hashes
    first_passages = collection.first_passage_indices
    if first_passages is not None and len(np.unique(first_passages)) >= MIN_FILE_COUNT:
        file_hashes = np.zeros_like(hashes)  # of all passages, since many files may begin with the same notice
        np.add.at(file_hashes, first_passages, hashes)
        group_hashes = file_hashes[first_passages]
    # The third value makes this order independent of the one in which passages get training queries.
    sort_keys = combine_hashes(group_hashes, np.uint64(seed), np.uint64(1))
    held_out_count = max(min(query_count, int(MAX_HELD_OUT_FRACTION * len(hashes))), 1)
    is_held_out = np.isin(hashes, hashes[sort_keys <= np.sort(sort_keys)[held_out_count - 1]])
    if is_held_out.all():
        raise UserError(
            f"distill.collections.{collection_name} has too few distinct passages to hold some out for a test set"
        )
    return is_held_out


def write_test_set(collection: Collection, query_rows: np.ndarray, directory: str) -> list[str]:
    """Write the whole corpus, and the queries at `query_rows` with their qrels, in MTEB's layout. Return the URLs."""
    queries = collection.queries.take(query_rows)
    positive_ids = collection.qrels["document_id"].take(query_rows)  # the qrels have one row per query
    qrels = pa.table({"query-id": queries["id"], "corpus-id": positive_ids, "score": np.ones(len(queries), np.int32)})
    urls = [f"{directory}/{name}/test-00000.parquet" for name in ("queries", "qrels")]
    for url, table in zip(urls, (queries, qrels), strict=True):
        write_parquet(url, table)

    shard_urls = collection.documents.shard_urls
    corpus_urls = [f"{directory}/corpus/test-{index:05}.parquet" for index in range(len(shard_urls))]
    parallel.map_items(_copy_shard, list(zip(shard_urls, corpus_urls, strict=True)), "writing the test set")
    return urls + corpus_urls


def _copy_shard(urls: tuple[str, str]) -> None:
    shard_url, output_url = urls
    write_parquet(output_url, filesystem.read_arrow(shard_url, ["id", "text"]))
