"""Generate queries for a collection from its documents: whole sentences, and subsets of the words of one."""

import dataclasses
import math
import random
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.collections.collection import Collection
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.runtime import parallel
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.character_ranges import KANA_AND_HAN
from rerank_ray.text.minhash import combine_hashes

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[。！？\n]")
_WORD = re.compile(rf"[{KANA_AND_HAN}]{{1,2}}|[^\W{KANA_AND_HAN}](?:[-.']?[^\W{KANA_AND_HAN}])*")
QUERIES_PER_TASK = 50_000
SENTENCE_QUERY_SHARE = 0.5
SENTENCE_WORD_COUNTS = range(5, 41)


class GeneratedQueries(NamedTuple):
    collection: Collection
    # For each query, the document to leave out of its list, or -1. A model learns nothing from an exact copy.
    excluded_documents: np.ndarray


def choose_sentence(document: str, rng: random.Random) -> str | None:
    """Return a sentence of a plausible length for a query, or None unless the document has other sentences too."""
    sentences = _split_sentences(document)
    eligible_sentences = [sentence for sentence in sentences if len(_WORD.findall(sentence)) in SENTENCE_WORD_COUNTS]
    return rng.choice(eligible_sentences) if eligible_sentences and len(sentences) > 1 else None


def _split_sentences(document: str) -> list[str]:
    return [sentence for sentence in map(str.strip, _SENTENCE_END.split(document[:20_000])) if sentence]


def generate_keywords(document: str, rng: random.Random) -> str:
    """Return a span of one sentence, with a third of its words dropped so that phrase matching is not sufficient."""
    sentences = [_WORD.findall(sentence) for sentence in _split_sentences(document)]
    eligible_sentences = [words for words in sentences if len(words) >= 4]
    if not eligible_sentences:
        eligible_sentences = [max(sentences, key=len, default=[])]
    words = rng.choice(eligible_sentences)
    span_length = min(rng.randint(5, 14), len(words))
    span_start = rng.randint(0, len(words) - span_length)
    kept_indices = sorted(rng.sample(range(span_start, span_start + span_length), span_length - span_length // 3))
    query = " ".join(words[index] for index in kept_indices)
    return re.sub(rf"(?<=[{KANA_AND_HAN}]) (?=[{KANA_AND_HAN}])", "", query)


def sample_source_documents(document_hashes: np.ndarray, query_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Cycle through the shuffled documents. Return each query's document, and how often that has been used before."""
    cycle_indices, shuffled_indices = np.divmod(np.arange(query_count), len(document_hashes))
    return np.argsort(combine_hashes(document_hashes, np.uint64(seed)))[shuffled_indices], cycle_indices


def generate_queries(
    collection: Collection, query_count: int, seed: int, scratch_directory: str, progress_label: str
) -> GeneratedQueries:
    """Return `collection` with its queries replaced by `query_count` generated ones, less duplicates.

    The result has no qrels: the teacher determines relevance.
    """
    documents = collection.documents
    document_rows, cycle_indices = sample_source_documents(collection.document_hashes, query_count, seed)
    order = np.argsort(document_rows, kind="stable")

    def generate_batch(batch: tuple[np.ndarray, np.ndarray]) -> pa.Table:
        batch_rows, batch_cycles = batch
        batch_queries = []
        is_sentence = []
        for text, cycle_index in zip(documents.take(batch_rows).to_pylist(), batch_cycles.tolist(), strict=True):
            rng = random.Random(f"{seed} {cycle_index} {text[:500]}")
            sentence = choose_sentence(text, rng) if rng.random() < SENTENCE_QUERY_SHARE else None
            batch_queries.append(sentence or generate_keywords(text, rng))
            is_sentence.append(sentence is not None)
        return pa.table({"text": pa.array(batch_queries, TEXT), "excluded": np.where(is_sentence, batch_rows, -1)})

    task_count = math.ceil(query_count / QUERIES_PER_TASK)
    batches = [(document_rows[indices], cycle_indices[indices]) for indices in np.array_split(order, task_count)]
    queries = pa.concat_tables(parallel.map_items(generate_batch, batches, f"{progress_label}, making queries"))
    queries = queries.filter(pc.field("text") != "").group_by("text").aggregate([("excluded", "max")]).sort_by("text")
    generated_collection = replace_queries(collection, queries["text"], f"{scratch_directory}/made-queries")
    return GeneratedQueries(generated_collection, queries["excluded_max"].to_numpy())


def replace_queries(collection: Collection, texts: pa.ChunkedArray, url_prefix: str) -> Collection:
    """Return the documents of `collection` with the generated queries `texts`, and without qrels or candidates."""
    ids = pa.array([f"made-{index}" for index in range(len(texts))], TEXT)
    return dataclasses.replace(
        collection,
        queries=pa.table({"id": ids, "text": texts.combine_chunks()}),
        query_texts=ShardedColumn.write_texts(texts, url_prefix),
        qrels=collection.qrels[:0],
        candidates=None,
        excluded_counts=Counter(),
        has_document_level_qrels=False,
    )
