"""Approximate against exact dense search through Ray, on 1M generated vectors of 384 dimensions.

    python benchmarks/dense_search.py

The vectors are a mixture of Gaussians around all-MiniLM-L6-v2's embeddings of real passages. Each Gaussian spans the
directions to its passage's nearest neighbours. Exact search is timed on a sample of the queries.
"""

import argparse
import gzip
import json
import tempfile
import time

import numpy as np
import pyarrow as pa
import ray
from workloads import DATA

from rerank_ray.arrays import compute_offsets
from rerank_ray.model.embedder import Embedder
from rerank_ray.retrieval.approximate import ClusterIndex
from rerank_ray.retrieval.exact import search_exactly
from rerank_ray.runtime.cluster import connect_ray
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn

DEPTH = 100
NEIGHBOR_COUNT = 32
SHARD_ROWS = 16_384
EXACT_QUERY_COUNT = 2000


def embed_passages():
    with gzip.open(DATA / "scifact/corpus.jsonl.gz") as file:
        texts = [row["title"] for row in map(json.loads, file)]
    with gzip.open(DATA / "medquad/qa.jsonl.gz") as file:
        texts += [row["question"] for row in map(json.loads, file)]
    return Embedder("sentence-transformers/all-MiniLM-L6-v2").embed(sorted(set(texts)), "passage")


def write_vectors(centers, count, seed, url_prefix):
    generator = np.random.default_rng(seed)
    neighbors = np.argsort(-centers @ centers.T, axis=1)[:, 1 : NEIGHBOR_COUNT + 1]
    sizes = np.diff([*range(0, count, SHARD_ROWS), count])
    urls = [f"{url_prefix}-{index}.arrow" for index in range(len(sizes))]
    for url, size in zip(urls, sizes, strict=True):
        indices = generator.integers(len(centers), size=size)
        vectors = centers[indices]
        # The deviation from the centre is about half of the distance to a neighbour.
        for column in generator.integers(NEIGHBOR_COUNT, size=(8, size)):
            weights = generator.normal(0, 0.5 / 8**0.5, (size, 1)).astype(np.float32)
            vectors += weights * (centers[neighbors[indices, column]] - centers[indices])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        filesystem.write_arrow(url, pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 384)}))
    return ShardedColumn(urls, compute_offsets(sizes), "vector")


def time_call(function):
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=50_000)
    arguments = parser.parse_args()
    centers = embed_passages()
    with tempfile.TemporaryDirectory() as directory, connect_ray(cpus=2):
        # A query is not near the passages of its own centre alone, as it would be if they shared one.
        corpus = write_vectors(centers[::2], arguments.documents, 0, f"{directory}/corpus")
        queries = write_vectors(centers[1::2], arguments.queries, 1, f"{directory}/queries")
        id_ranks = np.arange(len(corpus))

        def search_sample(count):
            return ray.get(search_exactly(queries, np.arange(count), corpus, id_ranks, DEPTH, "exact"))

        search_sample(10)  # starts the workers
        exact_hits, exact_seconds = time_call(lambda: search_sample(EXACT_QUERY_COUNT))
        exact_seconds *= len(queries) / EXACT_QUERY_COUNT
        index, build_seconds = time_call(lambda: ClusterIndex.build(corpus, directory, "approximate"))
        probe_count, probe_seconds = time_call(lambda: index.choose_probe_count(queries, id_ranks, DEPTH, "probes"))
        hits, seconds = time_call(lambda: ray.get(index.search(queries, probe_count, id_ranks, DEPTH, "approximate")))
    recall = np.mean([np.isin(*rows).mean() for rows in zip(exact_hits.documents, hits.documents, strict=False)])
    setup_seconds = build_seconds + probe_seconds
    print(f"Exact: {exact_seconds:.0f} s. Approximate: {setup_seconds:.0f} s to index and {seconds:.0f} s to search.")
    print(f"Recall@{DEPTH} is {recall:.3f} with {probe_count} of {len(index.centroids)} clusters.")
    print(f"Speedup: {exact_seconds / seconds:.1f}, or {exact_seconds / (seconds + setup_seconds):.1f} with indexing.")


if __name__ == "__main__":
    main()
