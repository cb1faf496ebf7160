"""Score and order passages in this process, without Ray."""

import copy
import functools
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TypedDict

import numpy as np
import torch

from rerank_ray.errors import UserError
from rerank_ray.model.agreement import AgreementCheck, Keys
from rerank_ray.model.architectures import shares_prefixes
from rerank_ray.model.backends import get_backend
from rerank_ray.model.backends.base import QUANTIZED_PRECISIONS, Forward
from rerank_ray.model.backends.cpu import thread_pool
from rerank_ray.model.batch_runner import run_model
from rerank_ray.model.blend import resolve_blend
from rerank_ray.model.cross_encoder import Scorer
from rerank_ray.model.loading import choose_device, choose_dtype, get_storage_dtype
from rerank_ray.model.prompts import ScoringPrompt
from rerank_ray.model.reranker_loader import RerankerLoader
from rerank_ray.model.scoring_config import load_scoring_config
from rerank_ray.model.tokenization import Tokens


class Ranked(TypedDict):
    corpus_id: int
    score: float
    text: str


class Reranker:
    """A cross-encoder or a causal language model, from a directory or the Hugging Face Hub.

    `precision` is auto, bf16, fp16, fp32, int8 (on a CPU) or fp8 (on a GPU). With the last two, the first pairs are
    scored in fp32 too, and a degraded ranking is an error. `prompt`, `tokens` and `instruction` are for a language
    model, as in a recipe, and `kind="causal"` declares one that its files do not identify.
    """

    def __init__(
        self,
        name: str | PathLike[str],
        *,
        device: str | None = None,
        precision: str = "auto",
        max_length: int | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        kind: str | None = None,
        prompt: Sequence[str] = (),
        tokens: Sequence[str] = (),
        instruction: str | None = None,
    ) -> None:
        if kind not in (None, "classifier", "causal"):
            raise UserError(f"kind is classifier or causal, not {kind!r}")
        scoring_prompt = ScoringPrompt(prompt, tokens, instruction)
        if message := next(scoring_prompt.iter_validation_errors(), None):
            raise UserError(message)
        self.device = choose_device(device)
        get_backend(self.device).check_precision(precision)
        self.dtype = choose_dtype("auto" if precision in QUANTIZED_PRECISIONS else precision, self.device)
        loader = RerankerLoader(
            str(name),
            revision=revision,
            trust_remote_code=trust_remote_code,
            kind=kind,
            prompt=scoring_prompt,
            max_length=max_length,
        )
        self.scoring_config = load_scoring_config(loader.name, loader.commit)
        self.first_stage_weight = self.scoring_config.first_stage_weight  # None if the model has none
        self.threshold = self.scoring_config.threshold  # the lowest probability of a relevant passage, or None
        self._tokenize = loader.load_pair_encoder()
        self.max_length = self._tokenize.max_length
        self.cut_short = 0  # how many of the distinct pairs scored so far were past max_length
        loading_dtype = get_storage_dtype(torch.float32 if precision in QUANTIZED_PRECISIONS else self.dtype)
        scorer = loader.load_weights(loading_dtype).make_scorer().eval()
        self._shares_prefixes = scorer.is_packed and shares_prefixes(scorer.model)
        self._check: AgreementCheck | None = None
        thread_pool.run_in_new_thread(lambda: self._prepare(scorer, str(name), precision))
        self._forward = get_backend(self.device).capture_scoring(scorer, self.dtype)

    def _prepare(self, scorer: Scorer, name: str, precision: str) -> None:
        backend = get_backend(self.device)
        if precision in QUANTIZED_PRECISIONS:
            reference = copy.deepcopy(scorer.to(self.device))
            self._check = AgreementCheck(name, precision, functools.partial(self._score, reference))
            backend.quantize_model(scorer, self.dtype)
        scorer.cast_body(get_storage_dtype(self.dtype))
        backend.prepare_scoring(scorer.to(self.device), self.dtype)

    @property
    def agreement(self) -> float | None:
        """Of int8 or fp8 with fp32, from 0 to 1, once 20 pairs have been scored."""
        return self._check.agreement if self._check else None

    @property
    def checking(self) -> bool:
        """Whether pairs are still scored in fp32 too."""
        return bool(self._check and self._check.score_reference)

    def predict(self, pairs: Iterable[Sequence[str]]) -> np.ndarray:
        """Raw float32 logits for (query, passage) pairs, in their order."""
        pairs = list(pairs)
        for index, pair in enumerate(pairs):
            if isinstance(pair, str) or len(pair) != 2 or not (isinstance(pair[0], str) and isinstance(pair[1], str)):
                raise UserError(f"pair {index} is not two texts, a query and a passage: {pair!r:.100}")
        if not pairs:
            return np.empty(0, np.float32)
        # Reduced precision makes a logit depend a little on its batch, so batches must not depend on the input's order.
        keys = [(pair[1], pair[0]) for pair in pairs]
        unique_keys = sorted(set(keys), key=(lambda key: key[::-1]) if self._shares_prefixes else None)
        index_by_key = {key: index for index, key in enumerate(unique_keys)}
        if self._check:
            self._check(unique_keys, functools.partial(self._score, self._forward))
        scores = self._score(self._forward, unique_keys, count_truncations=True)
        return scores[[index_by_key[key] for key in keys]]

    def predict_probabilities(self, pairs: Iterable[Sequence[str]]) -> np.ndarray:
        """Calibrated float64 probabilities of relevance. If `threshold` is None, they are the sigmoid of the logits."""
        return self.scoring_config.compute_probabilities(self.predict(pairs))

    def rank(
        self,
        query: str,
        passages: Sequence[str],
        top_k: int | None = None,
        *,
        first_stage_scores: Sequence[float] | np.ndarray | None = None,
        first_stage_weight: float | None = None,
    ) -> list[Ranked]:
        """The passages, best first, each with its position in `passages` as `corpus_id`.

        With `first_stage_scores`, one per passage and higher for a better match, `score` is their blend with the logit.
        `first_stage_weight` overrides the weight that was saved with the model.
        """
        if isinstance(passages, str):
            raise UserError("passages is a list of texts, not one text")
        passages = list(passages)
        blend = resolve_blend(first_stage_scores, first_stage_weight, self.first_stage_weight, len(passages))
        logits = self.predict((query, passage) for passage in passages)
        scores = blend.compute_scores(logits) if blend else logits
        order = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [{"corpus_id": row, "score": float(scores[row]), "text": passages[row]} for row in order]

    def _score(self, forward: Forward, keys: Keys, count_truncations: bool = False) -> np.ndarray:
        def tokenize(rows: slice) -> tuple[Tokens, np.ndarray]:
            passages, queries = zip(*keys[rows], strict=True)
            return self._tokenize(queries, passages)

        scores, truncated_count = run_model(
            forward, tokenize, len(keys), get_backend(self.device), shares_prefixes=self._shares_prefixes
        )
        if count_truncations:
            self.cut_short += truncated_count
        return scores
