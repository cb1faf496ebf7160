"""Write a sampled benchmark in MTEB's reranking layout."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from rerank_ray.citations.candidate_sampling import STRATEGIES
from rerank_ray.citations.graph import CitationGraph
from rerank_ray.console.tables import format_markdown_table
from rerank_ray.formats.dataset_card import make_card_config
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn

CONFIG_NAMES = ("corpus", "queries", "qrels", "top_ranked")


def write_corpus_file(shard_url: str, row_indices: np.ndarray, output_url: str) -> None:
    write_parquet(output_url, filesystem.read_arrow(shard_url, ["id", "title", "text"]).take(row_indices))


def write_query_files(
    graph: CitationGraph, samples: np.ndarray, abstracts: ShardedColumn, set_directory: str, split: str
) -> None:
    """Write `qrels`, `top_ranked` and `queries` from the rows that `sample_candidates` returned."""
    query_indices, candidate_indices, strategy_indices = samples.T
    qrels = pa.table(
        {
            "query-id": graph.ids.take(query_indices),
            "corpus-id": graph.ids.take(candidate_indices),
            "score": (strategy_indices == STRATEGIES.index("reference")).astype(np.int32),
            "strategy": pa.array(STRATEGIES, TEXT).take(strategy_indices),
        }
    )
    # Sort candidates by id, so that their order does not leak their labels.
    qrels = qrels.sort_by([("query-id", "ascending"), ("corpus-id", "ascending")])

    grouped = qrels.group_by("query-id", use_threads=False).aggregate([("corpus-id", "list")])
    query_ids = grouped["query-id"]
    top_ranked = pa.table({"query-id": query_ids, "corpus-ids": grouped["corpus-id_list"].cast(pa.list_(pa.string()))})

    query_rows = graph.shard_rows[pc.index_in(query_ids, graph.ids).to_numpy()]
    titles = ShardedColumn(abstracts.shard_urls, abstracts.shard_offsets, "title").take(query_rows)
    query_texts = pc.binary_join_element_wise(titles, abstracts.take(query_rows), pa.scalar(" ", TEXT))
    queries = pa.table({"id": query_ids, "text": pc.utf8_trim_whitespace(query_texts)})

    for config_name, table in (("qrels", qrels), ("top_ranked", top_ranked), ("queries", queries)):
        write_parquet(f"{set_directory}/{config_name}/{split}-00000.parquet", table)


def render_dataset_card(
    split: str, set_counts: dict[str, int], table_counts: dict[str, int], seed: int, fingerprint: str
) -> str:
    configs = [
        make_card_config(name, [{"split": split, "path": f"{name}/{split}-*"}], fingerprint) for name in CONFIG_NAMES
    ]
    sections = [
        f"---\n{yaml.safe_dump({'task_categories': ['text-ranking'], 'configs': configs}, sort_keys=False)}---",
        "# Citation reranking",
        f"Built by rerank_ray with seed {seed}, in MTEB's reranking layout. "
        "A query is a paper's title and abstract, and "
        "its positives are drawn from its references. Every negative came out before the query and is not cited by it; "
        "`strategy` in `qrels` says how it was drawn. The terms of the source table apply.",
        format_markdown_table(["In this set", "count"], [list(row) for row in set_counts.items()]),
        format_markdown_table(["In the source table", "count"], [list(row) for row in table_counts.items()]),
    ]
    return "\n\n".join(sections) + "\n"
