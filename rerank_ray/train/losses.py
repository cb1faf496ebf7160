"""Losses as pure functions of scores, targets and a mask, each of shape [lists, items].

Each returns a sum and its number of terms, so that a step's mean does not depend on how the step is partitioned.
Values where the mask is false are ignored, but must be finite.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_MASKED_LOGIT = -1e9  # minus infinity would give NaN gradients


class LossSum(NamedTuple):
    total: Tensor
    term_count: Tensor


def bce_loss(scores: Tensor, labels: Tensor, mask: Tensor, smoothing: float = 0, pos_weight: float = 1) -> LossSum:
    """Binary cross-entropy on logits."""
    targets = labels * (1 - smoothing) + smoothing / 2
    terms = pos_weight * targets * functional.softplus(-scores) + (1 - targets) * functional.softplus(scores)
    return _sum_terms(terms, mask)


def mse_loss(scores: Tensor, targets: Tensor, mask: Tensor) -> LossSum:
    return _sum_terms((scores - targets) ** 2, mask)


def margin_mse_loss(scores: Tensor, targets: Tensor, mask: Tensor) -> LossSum:
    """Squared error of the margin between a list's first item and each other item (Hofstätter et al. 2020)."""
    errors = scores - targets
    return _sum_terms((errors[:, :1] - errors[:, 1:]) ** 2, mask[:, :1] & mask[:, 1:])


def ranknet_loss(scores: Tensor, targets: Tensor, mask: Tensor) -> LossSum:
    """Logistic loss, in nats, over the pairs of items whose targets differ (Burges et al. 2005)."""
    terms = functional.softplus(-_subtract_pairwise(scores))
    return _sum_terms(terms, _build_preference_mask(targets, mask))


def kl_loss(scores: Tensor, targets: Tensor, mask: Tensor) -> LossSum:
    """KL(softmax(targets) || softmax(scores)) for each list of at least two items."""
    log_probabilities = scores.masked_fill(~mask, _MASKED_LOGIT).log_softmax(1)
    target_log_probabilities = targets.masked_fill(~mask, _MASKED_LOGIT).log_softmax(1)
    terms = target_log_probabilities.exp() * (target_log_probabilities - log_probabilities) * mask
    return _sum_terms(terms.sum(1), mask.sum(1) > 1)


def listnet_loss(scores: Tensor, targets: Tensor, mask: Tensor) -> LossSum:
    """`kl_loss` on targets scaled to a standard deviation of 2 per list, so logits, cosines and grades all work."""
    list_sizes = mask.sum(1, keepdim=True).clamp(min=1)
    means = (targets * mask).sum(1, keepdim=True) / list_sizes
    centered_targets = (targets - means) * mask
    standard_deviations = (centered_targets.square().sum(1, keepdim=True) / list_sizes).sqrt()
    scaled_targets = 2 * centered_targets / standard_deviations.clamp(min=1e-6)
    return kl_loss(scores, scaled_targets, mask & (standard_deviations > 1e-6))


def infonce_loss(scores: Tensor, labels: Tensor, mask: Tensor) -> LossSum:
    """Softmax cross-entropy of each positive against the negatives of its list."""
    is_negative = mask & (labels <= 0)
    negative_logsumexp = scores.masked_fill(~is_negative, _MASKED_LOGIT).logsumexp(1, keepdim=True)
    terms = functional.softplus(negative_logsumexp - scores)
    return _sum_terms(terms, mask & (labels > 0) & is_negative.any(1, keepdim=True))


def lambda_loss(scores: Tensor, grades: Tensor, mask: Tensor) -> LossSum:
    """NDCG-Loss2++ (Wang et al. 2018) with mu = 10, in bits."""
    order = scores.detach().masked_fill(~mask, _MASKED_LOGIT).argsort(dim=1, descending=True, stable=True)
    ranks = order.argsort(1) + 1.0
    gains = (2 ** grades.clamp(min=0) - 1) * mask
    ideal_ranks = torch.arange(1, scores.shape[1] + 1, device=scores.device)
    ideal_gains = gains.sort(1, descending=True).values
    ideal_dcg = (ideal_gains * _compute_discounts(ideal_ranks)).sum(1, keepdim=True).clamp(min=1e-10)
    rank_distances = _subtract_pairwise(ranks).abs().clamp(min=1)
    distance_discounts = 10 * (_compute_discounts(rank_distances) - _compute_discounts(rank_distances + 1))
    discounts = distance_discounts + _subtract_pairwise(_compute_discounts(ranks)).abs()
    weights = discounts * _subtract_pairwise(gains / ideal_dcg).abs()
    terms = weights * functional.softplus(-_subtract_pairwise(scores)) / math.log(2)
    return _sum_terms(terms, _build_preference_mask(grades, mask))


def _compute_discounts(ranks: Tensor) -> Tensor:
    return 1 / torch.log2(1 + ranks)


def _subtract_pairwise(values: Tensor) -> Tensor:
    """Return a tensor whose element [list, i, j] is item i's value minus item j's."""
    return values[:, :, None] - values[:, None, :]


def _build_preference_mask(targets: Tensor, mask: Tensor) -> Tensor:
    """Return a mask whose element [list, i, j] is whether item i should rank above item j."""
    return (_subtract_pairwise(targets) > 0) & mask[:, :, None] & mask[:, None, :]


def _sum_terms(terms: Tensor, term_mask: Tensor) -> LossSum:
    return LossSum((terms * term_mask).sum(), term_mask.sum())
