"""Mapping of the string ids in a collection's files to row indices."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.collections.document_reader import get_document_id
from rerank_ray.formats import trec
from rerank_ray.formats.value_conversion import TEXT


class IdResolver:
    """Maps the string ids in tables of (query, document) pairs to row indices."""

    def __init__(self, query_ids: pa.Array, document_ids: pa.Array, has_chunked_documents: bool) -> None:
        self.query_ids = query_ids
        self._document_ids = document_ids
        self._has_chunked_documents = has_chunked_documents
        self._file_id_variants = get_file_id_variants(document_ids) if has_chunked_documents else []

    def is_document_level(self, pairs: pa.Table) -> bool:
        return self._has_chunked_documents and names_entire_files(pairs)

    def get_first_passage_indices(self) -> np.ndarray | None:
        if not self._has_chunked_documents:
            return None
        paths = self._file_id_variants[0]
        return pc.index_in(paths, paths).to_numpy().astype(np.int64)

    def resolve_pairs(
        self, pairs: pa.Table, *, has_escaped_ids: bool = False, is_document_level: bool = False
    ) -> pa.Table:
        """Return `pairs` with indices in `query` and `document`, and the document's id in `document_id`.

        Rows with an unknown query are dropped. An unknown document gets the index -1. `is_document_level` is for a
        part of a table, whose other parts may show that its ids are those of files.
        """
        is_document_level = is_document_level or self.is_document_level(pairs)
        id_variants = self._file_id_variants if is_document_level else [self._document_ids]
        try_unescaping = has_escaped_ids or self._has_chunked_documents
        query_indices = _find_id_indices(pairs["query"], [self.query_ids], try_unescaping)
        document_indices = _find_id_indices(pairs["document"], id_variants, try_unescaping)

        document_ids = pairs["document"]
        if self._has_chunked_documents:
            # Use one canonical id per document, whichever variant the input has.
            indices = document_indices.to_numpy()
            canonical_ids = id_variants[0].take(pa.array(indices, mask=indices < 0))
            document_ids = pc.coalesce(canonical_ids, document_ids)

        pairs = pairs.set_column(0, "query", query_indices).set_column(1, "document", document_indices)
        return pairs.append_column("document_id", document_ids).filter(pc.field("query") >= 0)


def names_entire_files(pairs: pa.Table) -> bool:
    """Return whether `pairs`, whose documents were split, refers to entire files and not to their passages."""
    return not pc.all(pc.match_substring_regex(pairs["document"], r"#\d+$"), min_count=0).as_py()


def find_document_indices(ids: pa.ChunkedArray, document_ids: pa.Array, has_chunked_documents: bool) -> np.ndarray:
    """Return the index of each of `ids` in `document_ids`, or -1. A file's path stands for its first passage."""
    id_variants = [document_ids, *(get_file_id_variants(document_ids) if has_chunked_documents else [])]
    return _find_id_indices(ids, id_variants, try_unescaping=False).to_numpy()


def get_file_id_variants(passage_ids: pa.Array) -> list[pa.Array]:
    """Return the path of each passage's file, with and without the extension."""
    paths = pa.array(map(get_document_id, passage_ids.to_pylist()), TEXT)
    return [paths, pc.replace_substring_regex(paths, r"\.[^./]*$", "")]


def unescape_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not pc.any(pc.match_substring(ids, "%")).as_py():
        return ids
    return pa.array(map(trec.unescape_id, ids.to_pylist()), TEXT)


def _find_id_indices(ids: pa.ChunkedArray, id_variants: list[pa.Array], try_unescaping: bool) -> pa.ChunkedArray:
    """Return each id's index in the first of `id_variants` that contains it, or -1."""
    indices = pc.coalesce(*(pc.index_in(ids, known_ids) for known_ids in id_variants))
    if try_unescaping and indices.null_count:
        unescaped_ids = unescape_ids(ids)
        indices = pc.coalesce(indices, *(pc.index_in(unescaped_ids, known_ids) for known_ids in id_variants))
    return indices.fill_null(-1).cast(pa.int64())


def deduplicate_pairs(pairs: pa.Table) -> pa.Table:
    """Return one row per pair, with its highest score, sorted by query and document."""
    keys = [name for name in pairs.column_names if name != "score"]
    max_scores = pairs.group_by(keys, use_threads=False).aggregate([("score", "max")])
    return max_scores.rename_columns([*keys, "score"]).sort_by([(key, "ascending") for key in keys])
