import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from rerank_ray.text import lsh, minhash
from tests.support.data import compute_jaccard, generate_sentence

THRESHOLD = 0.8
BAND_WIDTH = 6
CHAIN_COUNT = 150
CHAIN_LENGTH = 8


@pytest.fixture(scope="module")
def pairs():
    """Chains of (query, passage) pairs, in which each pair differs from the previous one by one character."""
    rng = random.Random(0)
    edited_pairs = []
    for _ in range(CHAIN_COUNT):
        pair = [generate_sentence(rng, 20), generate_sentence(rng, 20)]
        for _ in range(CHAIN_LENGTH):
            side = rng.randrange(2)
            index = rng.randrange(100)
            pair[side] = pair[side][:index] + "щ" + pair[side][index + 1 :]
            edited_pairs.append(tuple(pair))
    return edited_pairs


@pytest.fixture(scope="module")
def canonical_rows(pairs):
    texts = pa.array([text for pair in pairs for text in pair])
    text_indices = np.arange(len(texts)).reshape(-1, 2)
    salts = np.zeros(len(pairs), np.uint64)
    thresholds = np.full(len(pairs), THRESHOLD)
    return lsh.find_canonical_rows(texts, minhash.compute_sketch(texts).signatures, text_indices, salts, thresholds)


@pytest.fixture(scope="module")
def kept_rows(canonical_rows):
    return np.flatnonzero(canonical_rows == np.arange(len(canonical_rows)))


@pytest.fixture
def references_and_queries():
    """50 reference texts, and three queries: a variant of text 7, an unrelated text and a variant of text 3."""
    rng = random.Random(1)
    references = [generate_sentence(rng, 15) for _ in range(50)]
    queries = [references[7] + "?", generate_sentence(rng, 15), references[3].upper()]
    return references, queries


def compute_pair_similarity(first_pair, second_pair):
    return min(map(compute_jaccard, first_pair, second_pair, strict=True))


def test_most_edited_pairs_are_dropped_without_collapsing_every_chain(pairs, kept_rows):
    assert CHAIN_COUNT < len(kept_rows) < len(pairs) / 2


def test_canonical_row_is_kept_and_not_later(canonical_rows, kept_rows):
    for row, canonical_row in enumerate(canonical_rows):
        assert canonical_row in kept_rows
        assert canonical_row <= row


def test_canonical_row_is_similar_on_both_sides(pairs, canonical_rows):
    for row, canonical_row in enumerate(canonical_rows):
        assert compute_pair_similarity(pairs[row], pairs[canonical_row]) >= THRESHOLD


def test_kept_rows_of_a_chain_are_not_near_duplicates(pairs, kept_rows):
    for first_row, second_row in itertools.combinations(kept_rows, 2):
        if first_row // CHAIN_LENGTH == second_row // CHAIN_LENGTH:
            assert compute_pair_similarity(pairs[first_row], pairs[second_row]) < 0.9


def test_lookup_returns_reference_index_or_minus_one(references_and_queries):
    references, queries = references_and_queries
    match_indices = lsh.find_near_duplicates(pa.array(references), pa.array(queries), THRESHOLD, BAND_WIDTH)
    assert match_indices.tolist() == [7, -1, 3]


def test_near_duplicates_cluster_under_lowest_index(references_and_queries):
    references, queries = references_and_queries
    roots = lsh.cluster_near_duplicates(pa.array(references + queries), THRESHOLD, BAND_WIDTH)
    assert roots.tolist() == [*range(50), 7, 51, 3]
