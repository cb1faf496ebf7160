"""Configure DeepSpeed for a model, and run training steps and scoring passes on it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed, nn

from rerank_ray.errors import UserError
from rerank_ray.model.backends import get_backend
from rerank_ray.model.batching import Batch, partition_micro_batches
from rerank_ray.model.cross_encoder import Scorer
from rerank_ray.train import deepspeed_internals
from rerank_ray.train.dataset import Examples
from rerank_ray.train.flat_parameters import FlatScorer
from rerank_ray.train.objective import Objective
from rerank_ray.train.optimizer_state import OptimizerState
from rerank_ray.train.settings import TrainSettings
from rerank_ray.train.student import get_trainable_parameters


class MicroBatch(NamedTuple):
    batch: Batch  # on the host
    examples: Examples
    row_indices: np.ndarray  # in the step's examples; empty for a dummy batch, which only joins the collectives


class PreparedStep(NamedTuple):
    micro_batches: list[MicroBatch]  # this worker's
    term_counts: list[int]  # of each loss, over all workers
    pair_count: int  # over all workers


def build_deepspeed_config(settings: TrainSettings, dtype: torch.dtype, parameter_count: int) -> dict[str, Any]:
    # DeepSpeed's default buckets take gigabytes regardless of the model's size.
    bucket_size = 1024 * min(parameter_count // 1024 + 1, 200_000)
    zero_config: dict[str, object] = {
        "stage": settings.zero_stage,
        "reduce_bucket_size": bucket_size,
        "allgather_bucket_size": bucket_size,
    }
    if settings.offload_optimizer:
        zero_config["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    defaults = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": settings.clip_gradients,
        "zero_optimization": zero_config | {"overlap_comm": False},
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 12},
        "timers": {"throughput": {"enabled": False}},  # it synchronizes with the GPU twice per step
    }
    return _merge_configs(defaults, settings.deepspeed)


def _merge_configs(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in overrides.items():
        if isinstance(defaults.get(key), dict):
            merged[key] = _merge_configs(defaults[key], value)
        else:
            merged[key] = value
    return merged


def _get_effective_dtype(config: Mapping[str, Any], requested_dtype: torch.dtype) -> torch.dtype:
    """`train.deepspeed` can enable a 16-bit format that `precision` did not request."""
    if config["bf16"]["enabled"]:
        return torch.bfloat16
    if config["fp16"]["enabled"]:
        return torch.float16
    return requested_dtype


def reduce_minimum(value: int, device: torch.device) -> int:
    """Return the minimum of `value` over all workers. Every worker must call it."""
    tensor = torch.tensor(int(value), device=device)
    distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
    return int(tensor)


def _group_by_weight_decay(scorer: Scorer, weight_decay: float) -> list[tuple[list[str], float]]:
    """Return the names of the trainable parameters and their weight decay, for each group that is not empty."""
    linear_weights = {module.weight for module in scorer.modules() if isinstance(module, nn.Linear)}
    parameters = get_trainable_parameters(scorer)
    decayed_names = [name for name, parameter in parameters.items() if parameter in linear_weights]
    other_names = [name for name, parameter in parameters.items() if parameter not in linear_weights]
    return [(names, decay) for names, decay in ((decayed_names, weight_decay), (other_names, 0)) if names]


class TrainingEngine:
    """One worker's model and optimizer. All workers must call the same methods in the same order."""

    def __init__(self, scorer: Scorer, settings: TrainSettings, dtype: torch.dtype, device: torch.device) -> None:
        import deepspeed

        deepspeed_internals.disable_shared_memory_collectives()
        if dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("this worker's hardware does not support training in fp16; use precision=auto")
        self.device = device
        self.rank = distributed.get_rank()
        self.world_size = distributed.get_world_size()
        backend = get_backend(device)
        # Workers with different GPUs must still partition a step in the same way.
        default_token_budget = reduce_minimum(backend.get_micro_batch_tokens(scorer.model.config), device)
        self._token_budget = settings.micro_batch_tokens or default_token_budget

        initial_weights = {
            name: parameter.detach().clone() for name, parameter in get_trainable_parameters(scorer).items()
        }
        parameter_count = sum(weight.numel() for weight in initial_weights.values())
        config = build_deepspeed_config(settings, dtype, parameter_count)
        self.dtype = _get_effective_dtype(config, dtype)
        zero_config = config["zero_optimization"]
        offloads_optimizer = "offload_optimizer" in zero_config
        if self.dtype == torch.int16 and self.world_size == 1 and zero_config["stage"] == 1 and not offloads_optimizer:
            zero_config["stage"] = 0  # with nothing to shard and no separate master weights, ZeRO would only copy
        backend.prepare_training(scorer, self.dtype, sharded=zero_config["stage"] == 3)

        # CUDA graphs cost device memory, which these settings are meant to save.
        saves_memory = zero_config["stage"] == 3 or offloads_optimizer or settings.activation_checkpointing
        capture = None if saves_memory else backend.make_training_capture(scorer, self.dtype)
        name_groups, weight_decays = zip(*_group_by_weight_decay(scorer, settings.weight_decay), strict=True)
        all_workers_capture = reduce_minimum(capture is not None, device)  # ZeRO needs one parameter layout on all
        module: nn.Module
        if all_workers_capture and capture:
            flat_scorer = FlatScorer(scorer, name_groups, capture)
            module = flat_scorer
            parameter_groups = [[parameter] for parameter in flat_scorer.flat_parameters]
            layout = dict(zip(flat_scorer.flat_parameters, flat_scorer.shapes, strict=True))
        else:
            module = scorer
            parameter_groups = [[scorer.get_parameter(name) for name in names] for names in name_groups]
            layout = {scorer.get_parameter(name): {name: weight.shape} for name, weight in initial_weights.items()}

        adam_groups = [
            {"params": list(parameters), "weight_decay": weight_decay}
            for parameters, weight_decay in zip(parameter_groups, weight_decays, strict=True)
        ]
        self._adam = torch.optim.AdamW(adam_groups, fused=True)
        self._engine = deepspeed.initialize(model=module, optimizer=self._adam, config=config)[0]
        self._engine.train()
        deepspeed_internals.skip_unnecessary_all_reduce(self._engine)
        self.optimizer_state = OptimizerState(self._engine, self._adam, parameter_groups, layout)
        # DeepSpeed created its master weights from weights that it had already rounded.
        self.optimizer_state.load_tensors(lambda name: initial_weights[name])

    def prepare_step(self, examples: Examples, objective: Objective) -> PreparedStep:
        """Do a step's host work. Between `compute_gradients` and `update_weights`, it overlaps the GPU's work."""
        micro_batches = list(self._iter_micro_batches(examples))
        return PreparedStep(micro_batches, objective.count_terms(examples), examples.pair_count)

    def compute_gradients(self, step: PreparedStep, objective: Objective) -> torch.Tensor:
        """Return this worker's contribution to the loss, without synchronizing with the device."""
        local_loss = torch.zeros((), device=self.device)
        for batch, examples, row_indices in step.micro_batches:
            is_dummy = len(row_indices) == 0
            loss = objective.compute_loss(self._engine(batch.to(self.device)), examples, step.term_counts)
            loss_factor = 0 if is_dummy else self.world_size  # DeepSpeed averages over workers
            self._engine.backward(loss * loss_factor, scale_wrt_gas=False)
            if not is_dummy:
                local_loss += loss.detach()
        return local_loss

    def update_weights(self, learning_rate: float) -> None:
        """Run the optimizer. DeepSpeed reads the gradient norm here, which synchronizes with the device."""
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._engine.step()

    @torch.no_grad()
    def score_examples(self, examples: Examples) -> torch.Tensor:
        """Return the logits of all pairs, on every worker."""
        self._engine.eval()
        scores = torch.zeros(examples.pair_count, device=self.device)
        for batch, _, row_indices in self._iter_micro_batches(examples):
            logits = self._engine(batch.to(self.device))
            if len(row_indices) > 0:
                scores[torch.from_numpy(examples.get_pair_indices(row_indices))] = logits
        self._engine.train()
        distributed.all_reduce(scores)
        return scores.cpu()

    def close(self) -> None:
        self._engine.destroy()

    def _iter_micro_batches(self, examples: Examples) -> Iterator[MicroBatch]:
        """Workers run in lockstep, so one without rows runs the shortest example, whose result is discarded."""
        token_counts = examples.token_counts
        for row_indices in partition_micro_batches(token_counts, self.world_size, self._token_budget)[self.rank]:
            if len(row_indices) > 0:
                local_examples = examples.take(row_indices)
            else:
                local_examples = examples.take(np.array([token_counts.argmin()]))
            yield MicroBatch(Batch.pack(local_examples.tokens, self.device), local_examples, row_indices)
