from datasketch import MinHash
from hypothesis import given

from rerank_ray.text import minhash
from tests.support.data import compute_shingles
from tests.text.strategies import TEXTS

# A text, then variants of it in: case; ё and punctuation; the grouping of digits; the sign.
VARIANTS = ["Ёлка 8.2", "ёлка 8.2", "елка, 8 2?", "ёлка 82", "ёлка -8.2"]


def hash_shingle(encoded_shingle):
    factors = zip(encoded_shingle.decode(), minhash.SHINGLE_MULTIPLIERS, strict=False)
    return sum(ord(char) * int(multiplier) for char, multiplier in factors) % 2**32


def compare_to_first(hashes):
    return (hashes == hashes[0]).tolist()


@given(TEXTS)
def test_signatures_match_datasketch(text):
    reference = MinHash(minhash.PERMUTATION_COUNT, hashfunc=hash_shingle)
    reference.update_batch([shingle.encode() for shingle in compute_shingles(text)])
    assert minhash.compute_sketch([text]).signatures[0].tolist() == reference.hashvalues.tolist()


def test_lowercase_hash_ignores_only_case():
    sketch = minhash.compute_sketch(VARIANTS, permutation_count=0)
    assert compare_to_first(sketch.lowercase_hash) == [True, True, False, False, False]


def test_alphanumeric_hash_ignores_case_and_punctuation():
    sketch = minhash.compute_sketch(VARIANTS, permutation_count=0)
    assert compare_to_first(sketch.alphanumeric_hash) == [True, True, True, True, True]


def test_digits_hash_distinguishes_digit_grouping_and_sign():
    sketch = minhash.compute_sketch(VARIANTS, permutation_count=0)
    assert compare_to_first(sketch.digits_hash) == [True, True, True, False, False]


def test_alphanumeric_hash_distinguishes_symbol_suffixes_and_vowel_signs():
    sketch = minhash.compute_sketch(["C", "C++", "C#", "कल", "किल"], permutation_count=0)
    assert len(set(sketch.alphanumeric_hash)) == 5
