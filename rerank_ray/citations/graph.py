"""The citation graph. Papers are indexed by date and then by id, so those before a given day are a prefix."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from rerank_ray.arrays import compute_offsets
from rerank_ray.citations.paper_reader import UNDATED
from rerank_ray.storage import filesystem
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.minhash import combine_hashes
from rerank_ray.text.unicode import as_texts


@dataclasses.dataclass(frozen=True)
class CitationGraph:
    ids: pa.Array
    shard_rows: np.ndarray  # each paper's row in the concatenated shards
    has_text: np.ndarray
    content_hashes: np.ndarray  # of the title and the abstract
    earlier_paper_counts: np.ndarray  # how many papers were certainly published before each one
    references: sparse.csr_array  # citing paper to cited papers
    subjects: sparse.csr_array  # paper to subjects
    subject_papers: sparse.csr_array  # subject to papers


def build_graph(shard_urls: list[str]) -> tuple[CitationGraph, dict[str, int]]:
    """Return the graph, and counts of the papers and of the defects in the source table."""
    columns = ["id", "has_text", "content", "first_day", "last_day", "references", "subjects"]
    table = pa.concat_tables(filesystem.read_arrow(url, columns) for url in shard_urls)
    shard_rows = _deduplicate_by_id(table)
    shard_rows = shard_rows[np.argsort(table["last_day"].to_numpy()[shard_rows], kind="stable")]
    paper_count = len(shard_rows)
    duplicate_count = len(table) - paper_count

    table = table.take(shard_rows).combine_chunks()
    ids = as_texts(table["id"])
    last_days = table["last_day"].to_numpy()
    has_text = table["has_text"].to_numpy() > 0

    citing = pc.list_parent_indices(table["references"]).to_numpy()
    cited = pc.index_in(pc.list_flatten(table["references"]), ids).fill_null(-1).to_numpy()
    is_valid_reference = (cited >= 0) & (cited != citing)
    references = _build_adjacency(citing[is_valid_reference], cited[is_valid_reference], (paper_count, paper_count))

    subject_names = pc.utf8_lower(pc.list_flatten(table["subjects"]))
    _, subject_indices = np.unique(hash_texts(subject_names), return_inverse=True)
    subject_count = int(subject_indices.max(initial=0)) + 1
    paper_indices = pc.list_parent_indices(table["subjects"]).to_numpy()
    subjects = _build_adjacency(paper_indices, subject_indices, (paper_count, subject_count))

    graph = CitationGraph(
        ids=ids,
        shard_rows=shard_rows,
        has_text=has_text,
        content_hashes=table["content"].to_numpy(),
        earlier_paper_counts=np.searchsorted(last_days, table["first_day"].to_numpy()),
        references=references,
        subjects=subjects,
        subject_papers=subjects.T.tocsr(),
    )
    table_counts = {
        "papers": paper_count,
        "repeated ids": duplicate_count,
        "papers without a date": int((last_days == UNDATED).sum()),
        "papers without an abstract": int((~has_text).sum()),
        "references to papers outside the table": int((cited < 0).sum()),
        "self-citations": int((cited == citing).sum()),
    }
    return graph, table_counts


def sample_queries(graph: CitationGraph, count: int, seed: int) -> tuple[np.ndarray, int]:
    """Return the indices of up to `count` eligible papers, and the number of eligible papers.

    A paper is eligible if it has an abstract, a positive and an earlier paper.
    """
    positive_counts = graph.references @ graph.has_text.astype(np.int32)
    earlier_counts = compute_offsets(graph.has_text)[graph.earlier_paper_counts]
    eligible_papers = np.flatnonzero(graph.has_text & (positive_counts > 0) & (earlier_counts > 0))
    shuffle_keys = combine_hashes(hash_texts(graph.ids.take(eligible_papers)), np.uint64(seed))
    return eligible_papers[np.argsort(shuffle_keys)[:count]], len(eligible_papers)


def _deduplicate_by_id(table: pa.Table) -> np.ndarray:
    """Return one row index per id, sorted by id. The most complete record is kept, regardless of file order."""
    table = table.append_column("reference_count", pc.list_value_length(table["references"]))
    completeness_keys = [(name, "descending") for name in ("has_text", "reference_count", "content", "first_day")]
    order = pc.sort_indices(table, [("id", "ascending"), *completeness_keys]).to_numpy().astype(np.int64)
    sorted_ids = as_texts(table["id"].take(order))
    is_first = np.append(True, pc.not_equal(sorted_ids[1:], sorted_ids[:-1]).to_numpy(zero_copy_only=False))
    return order[is_first]


def _build_adjacency(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
