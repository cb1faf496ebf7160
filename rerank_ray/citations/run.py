"""Run the citations stage on Ray: read the papers, build the graph, sample queries and candidates, and write."""

import dataclasses

import numpy as np
import ray

from rerank_ray.arrays import compute_offsets
from rerank_ray.citations.benchmark_writer import render_dataset_card, write_corpus_file, write_query_files
from rerank_ray.citations.candidate_sampling import STRATEGIES, sample_candidates
from rerank_ray.citations.graph import CitationGraph, build_graph, sample_queries
from rerank_ray.citations.paper_reader import write_paper_shards
from rerank_ray.citations.settings import CitationSettings
from rerank_ray.citations.summary import CitationSummary, format_counts
from rerank_ray.errors import UserError
from rerank_ray.formats.tables import TableFragment
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageDirectories
from rerank_ray.storage.sharded_column import ShardedColumn

QUERIES_PER_TASK = 1000


def build_benchmarks(
    fragments: list[tuple[TableFragment, dict[str, str]]],
    settings: CitationSettings,
    directories: StageDirectories,
    seed: int,
) -> tuple[list[str], CitationSummary]:
    """Write `benchmark/` and, with `training_queries`, `benchmark_train/`. Return the files and the summary."""
    abstracts, dropped_count = _read_papers(fragments, settings.list_separator, directories.scratch_directory)
    if not len(abstracts):
        raise UserError(f"{settings.papers} has no paper with an id")

    graph_ref, table_counts_ref = parallel.submit_task(build_graph, abstracts.shard_urls, num_returns=2)
    table_counts = ray.get(table_counts_ref) | {"rows that are malformed or have no id": dropped_count}
    query_count = settings.queries + settings.training_queries
    query_indices, eligible_count = ray.get(parallel.submit_task(sample_queries, graph_ref, query_count, seed))
    table_counts["papers that can be queries"] = eligible_count
    test_queries, train_queries = np.split(query_indices, [settings.queries])

    builder = _SetBuilder(graph_ref, abstracts, table_counts, settings, directories, seed)
    set_counts = {"benchmark": builder.build_set("benchmark", "test", test_queries, excluded_papers=np.empty(0, int))}
    if settings.training_queries:
        # Test queries are not candidates here either, or training would see their citations in the reverse direction.
        set_counts["benchmark_train"] = builder.build_set(
            "benchmark_train", "train", train_queries, excluded_papers=test_queries
        )
    files = [
        f"{set_name}/{path}"
        for set_name in set_counts
        for path in filesystem.list_files_recursively(f"{directories.staging_directory}/{set_name}")
    ]
    return files, CitationSummary(table=table_counts, sets=set_counts)


def _read_papers(
    fragments: list[tuple[TableFragment, dict[str, str]]], list_separator: str, scratch_directory: str
) -> tuple[ShardedColumn, int]:
    """Write the scratch shards. Return their abstract column and the number of dropped rows."""
    task_arguments = [
        (fragment, columns_by_role, list_separator, f"{scratch_directory}/{index}")
        for index, (fragment, columns_by_role) in enumerate(fragments)
    ]
    shards_by_task = parallel.map_items(
        lambda arguments: write_paper_shards(*arguments), task_arguments, "reading papers"
    )
    shards = [shard for task_shards in shards_by_task for shard in task_shards]
    shard_offsets = compute_offsets([shard.paper_count for shard in shards])
    return ShardedColumn([shard.url for shard in shards], shard_offsets), sum(shard.dropped_count for shard in shards)


@dataclasses.dataclass(frozen=True)
class _SetBuilder:
    graph_ref: ray.ObjectRef  # of the CitationGraph
    abstracts: ShardedColumn
    table_counts: dict[str, int]
    settings: CitationSettings
    directories: StageDirectories
    seed: int

    def build_set(
        self, set_name: str, split: str, query_indices: np.ndarray, excluded_papers: np.ndarray
    ) -> dict[str, int]:
        """Write the directory `set_name` and return its counts. No candidate has the content of `excluded_papers`."""
        samples = self._sample_candidates(set_name, query_indices, excluded_papers)
        if not len(samples):
            raise UserError(
                f"{self.settings.papers} has no eligible query for {set_name}/. A query needs a date, an abstract, a "
                f"reference that has an abstract, and an earlier paper. Found: {format_counts(self.table_counts)}."
            )
        sampled_queries, candidates, strategy_indices = samples.T
        set_directory = f"{self.directories.staging_directory}/{set_name}"
        corpus_rows = ray.get(parallel.submit_task(_get_sorted_shard_rows, self.graph_ref, np.unique(candidates)))
        query_files_ref = parallel.submit_task(
            write_query_files, self.graph_ref, samples, self.abstracts, set_directory, split
        )
        self._write_corpus(set_name, split, corpus_rows)
        ray.get(query_files_ref)

        set_counts = {"queries": len(np.unique(sampled_queries)), "documents": len(corpus_rows)}
        strategy_counts = np.bincount(strategy_indices, minlength=len(STRATEGIES)).tolist()
        set_counts.update(zip(STRATEGIES, strategy_counts, strict=True))
        card = render_dataset_card(split, set_counts, self.table_counts, self.seed, self.directories.fingerprint)
        filesystem.write_text(f"{set_directory}/README.md", card)
        return set_counts

    def _sample_candidates(self, set_name: str, query_indices: np.ndarray, excluded_papers: np.ndarray) -> np.ndarray:
        # Local names, so that Ray does not serialize `self` with the task.
        graph_ref = self.graph_ref
        settings = self.settings
        seed = self.seed

        def sample_batch(batch_indices: np.ndarray) -> np.ndarray:
            graph = ray.get(graph_ref)
            is_excluded = np.isin(graph.content_hashes, graph.content_hashes[excluded_papers])
            return sample_candidates(graph, batch_indices, graph.has_text & ~is_excluded, settings, seed)

        batch_starts = range(0, len(query_indices), QUERIES_PER_TASK)
        batches = [query_indices[start : start + QUERIES_PER_TASK] for start in batch_starts]
        return np.concatenate(
            [np.empty((0, 3), np.int32), *parallel.map_items(sample_batch, batches, f"{set_name}, drawing")]
        )

    def _write_corpus(self, set_name: str, split: str, corpus_rows: np.ndarray) -> None:
        """Write one file for each shard that holds any of the sorted `corpus_rows`."""
        shard_offsets = self.abstracts.shard_offsets
        rows_by_shard = np.split(corpus_rows, np.searchsorted(corpus_rows, shard_offsets[1:-1]))
        task_arguments = []
        for shard_index, rows in enumerate(rows_by_shard):
            if len(rows):
                url = f"{self.directories.staging_directory}/{set_name}/corpus/{split}-{shard_index:05}.parquet"
                task_arguments.append((self.abstracts.shard_urls[shard_index], rows - shard_offsets[shard_index], url))
        parallel.map_items(lambda arguments: write_corpus_file(*arguments), task_arguments, f"{set_name}, writing")


def _get_sorted_shard_rows(graph: CitationGraph, paper_indices: np.ndarray) -> np.ndarray:
    return np.sort(graph.shard_rows[paper_indices])
