"""The table of losses, and the learning rate schedule."""

import math

import pytest

from rerank_ray.train.objective import LOSS_FUNCTIONS, compute_learning_rate
from rerank_ray.train.settings import ListSettings, PhaseSettings


def test_every_loss_name_in_a_recipe_has_a_function():
    assert set(LOSS_FUNCTIONS) == {*PhaseSettings().get_supported_losses(), *ListSettings().get_supported_losses()}


def test_cosine_schedule_follows_the_warmup():
    phase = PhaseSettings(learning_rate=2, warmup=0.2, schedule="cosine")
    actual = [compute_learning_rate(phase, step_index, total_steps=10) for step_index in range(10)]
    warmup_rates = [1, 2]
    cosine_rates = [1 + math.cos(math.pi * step_index / 8) for step_index in range(8)]
    assert actual == pytest.approx(warmup_rates + cosine_rates)
