import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray.distill.candidate_sampling import sample_candidates, select_validation_candidates
from rerank_ray.text.minhash import combine_hashes

HIT_COUNTS = st.integers(0, 40)
POSITIVE_SETS = st.sets(st.integers(0, 60), max_size=8)
LIST_SIZES = st.integers(2, 20)
HASHES = combine_hashes(np.arange(61, dtype=np.uint64))


def make_hits_and_qrels(hit_count, positives):
    """The hits of the only query are documents 0 to `hit_count` - 1 in rank order, with scores 100, 99, ..."""
    documents = np.arange(hit_count)
    hits = pa.table(
        {"query": np.zeros(hit_count, int), "document": documents, "score": 100.0 - documents, "rank": documents + 1}
    )
    qrels = pa.table(
        {
            "query": np.zeros(len(positives), int),
            "document": np.array(sorted(positives), int),
            "score": np.ones(len(positives)),
        }
    )
    return hits, qrels


def sample_pairs(hit_count, positives, list_size, document_hashes=HASHES):
    return sample_candidates(*make_hits_and_qrels(hit_count, positives), HASHES, document_hashes, list_size, seed=0)


def sample_list(hit_count, positives, list_size):
    """Return the documents and labels of `sample_pairs`."""
    pairs = sample_pairs(hit_count, positives, list_size)
    return pairs["document"].to_pylist(), pairs["label"].to_pylist()


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_list_is_filled_to_list_size_with_distinct_documents(hit_count, positives, list_size):
    documents, _ = sample_list(hit_count, positives, list_size)
    assert min(list_size, hit_count) <= len(set(documents)) == len(documents) <= list_size


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_labels_mark_exactly_the_known_positives(hit_count, positives, list_size):
    documents, labels = sample_list(hit_count, positives, list_size)
    labeled_documents = [document for document, label in zip(documents, labels, strict=True) if label == 1]
    assert labeled_documents == sorted(positives & set(documents))


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_half_of_a_list_is_reserved_for_retrieved_positives(hit_count, positives, list_size):
    documents, _ = sample_list(hit_count, positives, list_size)
    retrieved_positives = positives & set(range(hit_count))
    assert len(retrieved_positives & set(documents)) >= min(len(retrieved_positives), list_size // 2)


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_one_positive_is_added_only_if_none_was_retrieved(hit_count, positives, list_size):
    documents, _ = sample_list(hit_count, positives, list_size)
    assert sum(document >= hit_count for document in documents) == int(bool(positives) and min(positives) >= hit_count)


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_validation_list_is_the_top_hits_unless_they_miss_every_positive(hit_count, positives, depth):
    pairs = select_validation_candidates(*make_hits_and_qrels(hit_count, positives), HASHES, depth)
    top_hits = list(range(min(hit_count, depth)))
    assert pairs["document"].to_pylist() == ([] if positives and positives.isdisjoint(top_hits) else top_hits)


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_list_contains_the_top_hits(hit_count, positives, list_size):
    documents, _ = sample_list(hit_count, positives, list_size)
    assert set(range(min(hit_count, list_size // 4))) <= set(documents)


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_longer_list_contains_a_shorter_one_that_fits_all_positives(hit_count, positives, list_size):
    short_list, _ = sample_list(hit_count, positives, list_size)
    long_list, _ = sample_list(hit_count, positives, list_size + 2)
    if len(positives) <= list_size // 2:
        assert set(short_list) <= set(long_list)


@given(HIT_COUNTS, POSITIVE_SETS, LIST_SIZES)
def test_only_hits_have_a_first_stage_score(hit_count, positives, list_size):
    pairs = sample_pairs(hit_count, positives, list_size)
    documents = pairs["document"].to_numpy()
    expected = np.where(documents < hit_count, 100 - documents, np.nan)
    np.testing.assert_array_equal(pairs["first_stage_score"].to_numpy(), expected)


def test_positive_retrieved_under_another_id_has_that_score():
    document_hashes = HASHES.copy()
    document_hashes[50] = document_hashes[1]
    pairs = sample_pairs(3, {50}, 4, document_hashes)
    assert pairs.select(["document", "first_stage_score"]).to_pydict() == {
        "document": [0, 2, 50],
        "first_stage_score": [100, 98, 99],
    }
