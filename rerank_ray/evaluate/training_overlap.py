"""Find the evaluated queries that a model was trained on."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.evaluate.systems import Systems
from rerank_ray.formats.parquet import MAX_ROW_GROUP_ROWS, open_parquet
from rerank_ray.runtime import parallel
from rerank_ray.storage.output_directory import OutputDirectory
from rerank_ray.text import lsh, minhash
from rerank_ray.text.normalization import normalize_texts

TRAINING_PREFIXES_BY_STAGE = {"curate": ("dataset/train/", "dataset/lists/train"), "distill": ("lists/train",)}


def list_training_files(systems: Systems) -> list[str]:
    """Return the training files of the output directory whose `model/` is the primary system, if there is one."""
    if systems.primary is None:
        return []
    model = systems.models[systems.primary].source
    root, _, directory_name = model.location.rstrip("/").rpartition("/")
    output = OutputDirectory(root)
    if model.on_hub or directory_name != "model" or not output.find_manifest("train"):
        return []
    return [
        url
        for stage_name, prefixes in TRAINING_PREFIXES_BY_STAGE.items()
        if output.find_manifest(stage_name)
        for prefix in prefixes
        for url in output.list_published_files(stage_name, prefix)
    ]


def find_seen_queries(queries_by_set: Mapping[str, pa.ChunkedArray], urls: Sequence[str]) -> dict[str, np.ndarray]:
    """Return, for each set, a mask of the queries that have an exact or near duplicate in the files at `urls`."""

    def match_file(url: str) -> dict[str, np.ndarray]:
        return match_training_file(queries_by_set, url)

    masks = {set_name: np.zeros(len(queries), bool) for set_name, queries in queries_by_set.items()}
    for indices_by_set in parallel.map_items(match_file, urls, "matching training queries", "files"):
        for set_name, query_indices in indices_by_set.items():
            masks[set_name][query_indices] = True
    return masks


def match_training_file(queries_by_set: Mapping[str, pa.ChunkedArray], url: str) -> dict[str, np.ndarray]:
    """Return, for each set, the indices of the queries that duplicate a value of the file's `query` column."""
    normalized_queries = {set_name: normalize_texts(queries)[0] for set_name, queries in queries_by_set.items()}
    sketches = {set_name: minhash.compute_sketch(queries) for set_name, queries in normalized_queries.items()}
    masks = {set_name: np.zeros(len(queries), bool) for set_name, queries in queries_by_set.items()}
    with open_parquet(url) as file:
        for batch in file.iter_batches(MAX_ROW_GROUP_ROWS, columns=["query"]):
            training_queries, _ = normalize_texts(pc.unique(batch["query"]))
            for set_name, queries in normalized_queries.items():
                masks[set_name] |= lsh.find_duplicate_queries(training_queries, queries, sketches[set_name]) >= 0
    return {set_name: np.flatnonzero(mask) for set_name, mask in masks.items()}
