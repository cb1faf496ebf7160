"""A phase's weighted sum of losses, and its learning rate schedule."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch

from rerank_ray.train import losses
from rerank_ray.train.dataset import Examples
from rerank_ray.train.settings import TEACHER_LOSSES, PhaseSettings

# By their names in a recipe.
LOSS_FUNCTIONS: dict[str, Callable[..., losses.LossSum]] = {
    "bce": losses.bce_loss,
    "infonce": losses.infonce_loss,
    "kl": losses.kl_loss,
    "lambda": losses.lambda_loss,
    "lambda_labels": losses.lambda_loss,
    "listnet": losses.listnet_loss,
    "margin_mse": losses.margin_mse_loss,
    "mse": losses.mse_loss,
    "ranknet": losses.ranknet_loss,
    "ranknet_labels": losses.ranknet_loss,
}


@dataclasses.dataclass(frozen=True)
class Objective:
    phase: PhaseSettings
    pos_weight: float

    def count_terms(self, examples: Examples) -> list[int]:
        """Return each loss's number of terms. Every worker has all of a step's targets, so this needs no collective."""
        loss_sums = self._compute_loss_sums(torch.zeros(examples.pair_count), examples)
        return [int(loss_sum.term_count) for loss_sum in loss_sums]

    def compute_loss(self, scores: torch.Tensor, examples: Examples, term_counts: list[int]) -> torch.Tensor:
        """Return the contribution of `examples` to the loss of a step that has `term_counts` terms in total."""
        loss_sums = self._compute_loss_sums(scores, examples)
        weighted_losses = [
            loss_sum.total * (weight / max(term_count, 1))
            for weight, loss_sum, term_count in zip(self.phase.loss.values(), loss_sums, term_counts, strict=True)
        ]
        return torch.stack(weighted_losses).sum()

    def _compute_loss_sums(self, scores: torch.Tensor, examples: Examples) -> list[losses.LossSum]:
        """Pad the pairs to [lists, items], and apply each loss."""
        list_sizes = np.diff(examples.pair_offsets)
        item_indices = np.arange(list_sizes.max())
        is_item = item_indices < list_sizes[:, None]
        pair_indices = np.where(is_item, examples.pair_offsets[:-1, None] + item_indices, 0)

        def copy_to_device(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(values).to(scores.device, non_blocking=True)

        padded_scores = scores[:, None] if len(item_indices) == 1 else scores[copy_to_device(pair_indices)]
        loss_sums = []
        for loss_name in self.phase.loss:
            pair_targets = examples.teacher_scores if loss_name in TEACHER_LOSSES else examples.labels
            targets = pair_targets[pair_indices]
            mask = is_item & ~np.isnan(targets)
            targets = np.where(mask, targets, 0)
            if loss_name == "lambda":
                targets = _scale_to_grades(targets, mask)
            options = {}
            if loss_name == "bce":
                options = {"smoothing": self.phase.label_smoothing, "pos_weight": self.pos_weight}
            loss_function = LOSS_FUNCTIONS[loss_name]
            device_targets = copy_to_device(targets.astype(np.float32))
            loss_sums.append(loss_function(padded_scores, device_targets, copy_to_device(mask), **options))
        return loss_sums


def _scale_to_grades(teacher_scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Scale each list to [0, 4]. LambdaLoss's gain is 2 ** grade, so with raw logits one item would dominate."""
    list_minimums = np.where(mask, teacher_scores, np.inf).min(1, keepdims=True)
    grades = np.where(mask, teacher_scores - list_minimums, 0)
    grades *= 4 / np.maximum(grades.max(1, keepdims=True), 1e-9)
    return grades


def compute_learning_rate(phase: PhaseSettings, step_index: int, total_steps: int) -> float:
    """`step_index` starts at 0. Neither the first nor the last step is wasted on a rate of 0."""
    peak_rate = float(phase.learning_rate)
    warmup_steps = math.ceil(phase.warmup * total_steps)
    if step_index < warmup_steps:
        return peak_rate * (step_index + 1) / warmup_steps
    decay_fraction = (step_index - warmup_steps) / (total_steps - warmup_steps)
    factors = {"linear": 1 - decay_fraction, "cosine": (1 + math.cos(math.pi * decay_fraction)) / 2, "constant": 1}
    return peak_rate * factors[phase.schedule]
