"""The recipe's `train` section."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rerank_ray.model.prompts import ScoringPrompt
from rerank_ray.settings import AUTO, REQUIRED, Section, format_suggestion, setting

TEACHER_LOSSES = ("listnet", "ranknet", "mse", "margin_mse", "kl", "lambda")
LABEL_LOSSES = ("bce", "infonce", "ranknet_labels", "lambda_labels")
DEFAULT_LIST_LOSS = {"listnet": 1.0, "infonce": 0.3}  # each is 0 on lists that lack its targets
MAX_DEFAULT_LENGTH = 512  # tokens
# The trainer depends on these, so `train.deepspeed` may not set them.
RESERVED_DEEPSPEED_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "optimizer",
    "scheduler",
    "managed_gradient_accumulation",
)
# These affect how a step is computed but not its result, so a checkpoint stays valid when they change.
EXECUTION_ONLY_KEYS = (
    "workers",
    "zero_stage",
    "micro_batch_tokens",
    "activation_checkpointing",
    "offload_optimizer",
    "checkpoint_every",
    "restarts",
)


@dataclasses.dataclass(kw_only=True)
class PhaseSettings(Section):
    loss: dict[str, float] = setting(
        dict, "A name, or names with weights. Default: `bce` for pairs, `{listnet: 1, infonce: 0.3}` for lists."
    )
    epochs: int | str = setting(AUTO, "Passes over the data, or [`auto`](training.md#automatic-settings).", low=1)
    batch_size: int = setting(32, "Rows in one step, over all workers.", low=1)
    learning_rate: float | int | str = setting(AUTO, "AdamW's peak rate, or `auto`.", low=0)
    warmup: float = setting(0.1, "The fraction of steps over which the learning rate rises.", low=0, high=1)
    schedule: str = setting(
        "linear", "The learning rate's decay after the warm-up.", choices=("linear", "cosine", "constant")
    )
    label_smoothing: float = setting(0.0, "For `bce`: 0.1 makes the labels 0.05 and 0.95.", low=0, high=0.99)
    balance_classes: bool = setting(False, "For `bce`: weigh positives by negatives / positives in the data.")
    max_rows: int | None = setting(None, "Train on a seeded sample of this many rows.", low=1)
    max_steps: int | None = setting(None, "Fit the schedule into at most this many steps.", low=1)
    validate_every: int | None = setting(
        None, "The interval in steps. Default: a quarter of the run, or with `patience` an epoch; at most 2,000.", low=1
    )
    patience: int | None = setting(None, "Stop after this many validations without a new best.", low=1)

    def __post_init__(self) -> None:
        # OmegaConf does not convert values of a union type, such as the text of an environment variable.
        with suppress(ValueError):
            self.epochs = int(self.epochs)
        with suppress(ValueError):
            self.learning_rate = float(self.learning_rate)
        # Not the field's default, into which OmegaConf would merge the losses that a recipe names.
        if not self.loss:
            self.loss = dict(DEFAULT_LIST_LOSS) if isinstance(self, ListSettings) else {"bce": 1.0}

    def iter_validation_errors(self) -> Iterator[str]:
        if min(self.loss.values()) < 0 or not any(self.loss.values()):
            yield f"loss needs at least one positive weight and no negative weight, but got {self.loss}"
        supported_losses = self.get_supported_losses()
        for loss_name in self.loss.keys() - set(supported_losses):
            yield f"loss cannot be '{loss_name}' here; {format_suggestion(loss_name, supported_losses)}"

    def get_supported_losses(self) -> tuple[str, ...]:
        return ("bce",)


@dataclasses.dataclass(kw_only=True)
class ListSettings(PhaseSettings):
    batch_size: int = setting(8, "Lists in one step, over all workers.", low=1)
    sources: list[str] = setting(
        list,
        "Sources of `curate` whose pairs are grouped into lists. Default: see [training](training.md).",
        omit_default=True,
    )

    def get_supported_losses(self) -> tuple[str, ...]:
        return TEACHER_LOSSES + LABEL_LOSSES


@dataclasses.dataclass(kw_only=True)
class LoraSettings(Section):
    rank: int = setting(16, "Of the adapter on each linear layer.", low=1)
    alpha: int | None = setting(None, "An adapter is scaled by `alpha` / `rank`. Default: twice the rank.", low=1)


@dataclasses.dataclass(kw_only=True)
class TrainSettings(Section):
    model: str = setting(REQUIRED, "A Hub id or a directory. A reranker keeps its head; any other encoder gets one.")
    revision: str | None = setting(None, "A Hub model's revision.", omit_default=True)
    prompt: list[str] = setting(
        list, "For a language model: prefix, body with `{query}` and `{passage}`, suffix.", omit_default=True
    )
    tokens: list[str] = setting(
        list, 'For a language model: false and true, in quotes, as in `["no", "yes"]`.', omit_default=True
    )
    instruction: str | None = setting(
        None, "For a language model. Default: its own, or one about web search.", omit_default=True
    )
    lora: LoraSettings | None = setting(
        None, "Train [low-rank adapters](training.md#lora) instead of all weights.", omit_default=True
    )
    layers: int | None = setting(None, "Keep only this many of the model's layers.", low=1, omit_default=True)
    max_length: int | None = setting(
        None, "Tokens in a pair. Default: the length that the model was tuned on, else its limit; at most 512.", low=8
    )
    pairs: PhaseSettings | None = setting(None, "The training phase on `dataset/`.")
    lists: ListSettings | None = setting(
        None, "The next phase, on `lists/`. With neither, each phase that has data runs."
    )
    weight_decay: float = setting(0.01, "Not applied to biases, norms or embeddings.", low=0)
    clip_gradients: float = setting(1.0, "The largest gradient norm; 0 for no limit.", low=0)
    dropout: float | None = setting(None, "Replaces every dropout rate of the model.", low=0, high=0.9)
    validation_rows: int = setting(10_000, "At most this many held-out pairs are scored each time.", low=0)
    workers: int | None = setting(None, "Default: one per GPU that the cluster can grow to, else one.", low=1)
    zero_stage: int = setting(1, "DeepSpeed's ZeRO stage.", choices=(0, 1, 2, 3))
    micro_batch_tokens: int | None = setting(
        None, "Tokens in one forward pass; a step accumulates as many as it needs. Default: by device.", low=1
    )
    activation_checkpointing: bool = setting(False, "Recompute each layer in the backward pass, to save memory.")
    offload_optimizer: bool = setting(False, "Keep the optimiser's state in the host's memory.")
    deepspeed: dict[str, Any] = setting(dict, "DeepSpeed's own settings, merged over the defaults.")
    checkpoint_every: int | None = setting(None, "The interval in steps. Default: about every two minutes.", low=1)
    restarts: int = setting(5, "The maximum number of resumes after a failed worker. Lost nodes do not count.", low=0)
    search: dict[str, Any] | None = setting(
        None, "[Values to try](tuning.md), such as `{lists.learning_rate: [2e-5, 1e-4]}`.", omit_default=True
    )
    prune_trials: bool = setting(True, "Stop a trial of `search` that is below the median halfway.", omit_default=True)

    def iter_validation_errors(self) -> Iterator[str]:
        yield from self.get_scoring_prompt().iter_validation_errors()
        # The export stores `prompt` as a chat template, which `CrossEncoder` truncates at the end.
        if len(self.prompt) == 3 and "{query}" in self.prompt[1].partition("{passage}")[2]:
            yield (
                "prompt has {query} after {passage}, so a pair over max_length would lose its query, in training and "
                "in the exported model. Put every {query} before {passage}."
            )
        if not self.get_phases():
            yield "at least one of pairs and lists must be set, but both are null"
        if self.offload_optimizer and not self.zero_stage:
            yield "offload_optimizer needs zero_stage 1, 2 or 3, but zero_stage is 0"
        for key in self.deepspeed.keys() & set(RESERVED_DEEPSPEED_KEYS):
            yield f"deepspeed.{key} cannot be set: batch_size, learning_rate and micro_batch_tokens determine it"

    def get_scoring_prompt(self) -> ScoringPrompt:
        return ScoringPrompt(tuple(self.prompt), tuple(self.tokens), self.instruction)

    def get_phases(self) -> dict[str, PhaseSettings]:
        """Return the enabled phases by name, in the order of training."""
        phases = {"pairs": self.pairs, "lists": self.lists}
        return {name: phase for name, phase in phases.items() if phase}
