"""The check that a quantized model ranks as the float32 one does."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from rerank_ray.errors import UserError

CHECKED_PAIRS = 120
LIST_SIZE = 20
MIN_AGREEMENT = 0.99
Keys = Sequence[tuple[str, str]]  # passage, query
ScoreKeys = Callable[[Keys], np.ndarray]


class AgreementCheck:
    """Compares `precision` with fp32 on the first `CHECKED_PAIRS` pairs that are scored."""

    def __init__(self, model_name: str, precision: str, score_reference: ScoreKeys) -> None:
        self._model_name = model_name
        self._precision = precision
        self._lock = threading.Lock()
        self._scores: list[tuple[float, float]] = []
        self.score_reference: ScoreKeys | None = score_reference
        self.agreement: float | None = None

    def __call__(self, keys: Keys, score_quantized: ScoreKeys) -> None:
        with self._lock:
            if self.score_reference:
                sample = sorted(keys, key=lambda key: key[1])[: CHECKED_PAIRS - len(self._scores)]
                self._scores += zip(self.score_reference(sample), score_quantized(sample), strict=True)
                if len(self._scores) >= LIST_SIZE:
                    self.agreement = compute_agreement(*np.array(self._scores).T)
                if len(self._scores) >= CHECKED_PAIRS:
                    self.score_reference = None  # frees the float32 model
        if self.agreement is not None and not self.agreement >= MIN_AGREEMENT:
            raise UserError(
                f"{self._precision} degrades the ranking of {self._model_name}: on {len(self._scores)} of these pairs "
                f"its agreement with fp32 is {self.agreement:.3f}, and {MIN_AGREEMENT} is needed. Use precision auto."
            )


def compute_agreement(reference_scores: np.ndarray, quantized_scores: np.ndarray) -> float:
    """Return nDCG@10 of the quantized order over lists of 20. A gain is a reference score minus its list's minimum."""
    list_count = len(reference_scores) // LIST_SIZE
    reference, quantized = (
        scores[: list_count * LIST_SIZE].reshape(list_count, LIST_SIZE)
        for scores in (reference_scores, quantized_scores)
    )
    gains = reference - reference.min(1, keepdims=True) + 1e-9
    discounts = 1 / np.log2(np.arange(2, 12))
    actual_dcg, ideal_dcg = (
        np.take_along_axis(gains, np.argsort(-scores)[:, :10], 1) @ discounts for scores in (quantized, reference)
    )
    return float((actual_dcg / ideal_dcg).mean())
