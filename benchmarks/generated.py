"""Generated text: Cyrillic words of Russian lengths, drawn by Zipf's law."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

CONSONANTS, VOWELS = "нтсрвлкмдпгзбчхжшцщф", "оеаиуяыю"


def vocabulary(size=200_000):
    generator = np.random.default_rng(0)
    syllables = np.array([consonant + vowel for consonant in CONSONANTS for vowel in VOWELS] + list(CONSONANTS[:9]))
    weights = np.append(np.outer(1 / np.arange(3, 23), 1 / np.arange(2, 10)), 0.05 / np.arange(1, 10))
    parts = generator.choice(syllables, (size, 7), p=weights / weights.sum())
    lengths = np.clip(np.log10(np.arange(size) + 1) + generator.normal(0.7, 0.7, size), 1, 7).astype(int)
    return pa.array(
        ["".join(row[:length]) for row, length in zip(parts.tolist(), lengths, strict=True)], pa.large_string()
    )


def texts(words, generator, count, mean_words, min_words=4):
    lengths = min_words + generator.poisson(generator.gamma(3, (mean_words - min_words) / 3, count))
    ranks = (np.exp(generator.random(lengths.sum()) * np.log(len(words) / 3 + 1)) * 3 - 3).astype(np.int64)
    lists = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), words.take(ranks))
    return pc.binary_join(lists, pa.scalar(" ", pa.large_string()))
