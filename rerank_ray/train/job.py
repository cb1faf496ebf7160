"""The complete description of one training phase, which the driver sends to every worker."""

import dataclasses
import math

from rerank_ray.storage.model_source import ModelSource
from rerank_ray.train.dataset import TokenizedDataset
from rerank_ray.train.settings import PhaseSettings, TrainSettings

VALIDATIONS_PER_RUN = 4
MAX_VALIDATION_INTERVAL_STEPS = 2000


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    phase_name: str
    settings: TrainSettings
    phase: PhaseSettings  # without `auto` values
    model: ModelSource
    dataset: TokenizedDataset
    seed: int
    precision: str
    directory: str  # for checkpoints and results; a job with other data or settings has another one

    @property
    def steps_per_epoch(self) -> int:
        return self.dataset.count_steps_per_epoch(self.phase.batch_size)

    @property
    def total_steps(self) -> int:
        generated_step_count = self.dataset.count_generated_steps(self.phase.batch_size)
        step_count = generated_step_count + int(self.phase.epochs) * self.steps_per_epoch
        if self.phase.max_steps:
            return min(step_count, self.phase.max_steps)
        return step_count

    @property
    def validation_interval(self) -> int:
        """In steps. With `patience`, an interval that depended on the run's length would stop long runs late."""
        if self.phase.validate_every:
            return self.phase.validate_every
        interval = self.steps_per_epoch if self.phase.patience else math.ceil(self.total_steps / VALIDATIONS_PER_RUN)
        return min(interval, MAX_VALIDATION_INTERVAL_STEPS)

    @property
    def pos_weight(self) -> float:
        """The weight of positives in the `bce` loss."""
        if self.phase.balance_classes and self.dataset.positive_count:
            return self.dataset.negative_count / self.dataset.positive_count
        return 1.0

    @property
    def progress_url(self) -> str:
        return f"{self.directory}/progress.json"

    @property
    def result_url(self) -> str:
        return f"{self.directory}/result.json"
