"""Read and write DeepSpeed's master weights and optimizer state. This needs several of its private APIs.

Tensors go in and out unsharded and in float32, so a checkpoint resumes with any worker count and ZeRO stage.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import distributed, nn

from rerank_ray.train.flat_parameters import split_flat_tensor

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")

# For each parameter, the names and shapes of the model's tensors in it. A flat parameter holds several.
type ParameterLayout = Mapping[nn.Parameter, Mapping[str, torch.Size]]


class OptimizerCounters(TypedDict):
    """The optimizer's state other than tensors. Checkpoints store these keys."""

    updates: int  # excludes fp16 steps that overflowed
    scaler: dict[str, float]  # attributes of the fp16 loss scaler; empty in other precisions


class OptimizerState:
    """Where a method takes `moment`, it is one of `ADAM_MOMENTS`, or None for the master weights."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        adam: torch.optim.AdamW,
        parameter_groups: Sequence[Sequence[nn.Parameter]],
        layout: ParameterLayout,
    ) -> None:
        """`parameter_groups` are those that `adam` had before DeepSpeed replaced them with master weights."""
        self._engine = engine
        self._adam = adam
        self._layout = layout
        self._zero_stage = engine.zero_optimization_stage()
        self._rank = distributed.get_rank()
        self._world_size = distributed.get_world_size()
        self._master_weights: dict[nn.Parameter, torch.Tensor] = {}
        if self._zero_stage == 0:
            # Without ZeRO, the optimizer holds one float32 tensor for each parameter, in the same order.
            for parameters, adam_group in zip(parameter_groups, adam.param_groups, strict=True):
                self._master_weights.update(zip(parameters, adam_group["params"], strict=True))
        self._initialize_moments()

    def gather_tensors(self, moment: str | None = None) -> dict[str, torch.Tensor]:
        """Return CPU copies by name on rank 0, and an empty dict on other ranks. Every worker must call it."""
        tensors = {}
        for parameter, shapes in self._layout.items():
            full_tensor = self._get_full_tensor(parameter, moment)
            if self._rank == 0:
                for name, view in split_flat_tensor(full_tensor.detach().flatten(), shapes).items():
                    tensors[name] = view.to("cpu", copy=True)
        return tensors

    def load_tensors(self, read_tensor: Callable[[str], torch.Tensor], moment: str | None = None) -> None:
        """Set each tensor to what `read_tensor` returns for its name."""
        for parameter, shapes in self._layout.items():
            flat_tensor = torch.cat([read_tensor(name).flatten() for name in shapes])
            self._set_full_tensor(parameter, moment, flat_tensor)

    def get_counters(self) -> OptimizerCounters:
        update_count = max(int(state["step"]) for state in self._adam.state.values())
        scaler_state = {}
        if self._engine.fp16_enabled():
            attributes = vars(self._get_loss_scaler())
            scaler_state = {name: value for name, value in attributes.items() if name.startswith(("cur_", "last_"))}
        return OptimizerCounters(updates=update_count, scaler=scaler_state)

    def restore(self, read_moment: Callable[[str, str], torch.Tensor], counters: OptimizerCounters) -> None:
        """Restore everything except the master weights. `read_moment` takes a moment and a tensor name."""
        for moment in ADAM_MOMENTS:
            self.load_tensors(functools.partial(read_moment, moment), moment)
        for state in self._adam.state.values():
            state["step"].fill_(counters["updates"])
        if counters["scaler"]:
            vars(self._get_loss_scaler()).update(counters["scaler"])

    def _initialize_moments(self) -> None:
        """Adam would create them in its first step: too late to restore into, and ZeRO would find only one group's."""
        zero_optimizer = self._engine.optimizer
        if self._zero_stage == 3:
            master_weights = zero_optimizer.fp32_partitioned_groups_flat
        else:
            master_weights = [weight for group in self._adam.param_groups for weight in group["params"]]
        for master_weight in master_weights:
            moments = {moment: torch.zeros_like(master_weight) for moment in ADAM_MOMENTS}
            self._adam.state[master_weight] = moments | {"step": torch.zeros((), device=master_weight.device)}
        if self._zero_stage in (1, 2):
            zero_optimizer._lazy_init_hp_params_optimizer_state()

    def _get_loss_scaler(self) -> object:
        optimizer = self._engine.optimizer
        return optimizer.loss_scale_config if self._zero_stage == 0 else optimizer.loss_scaler

    def _get_full_tensor(self, parameter: nn.Parameter, moment: str | None) -> torch.Tensor:
        from deepspeed import utils

        if self._zero_stage == 0:
            master_weight = self._master_weights[parameter]
            return self._adam.state[master_weight][moment] if moment else master_weight
        if moment:
            return utils.safe_get_full_optimizer_state(parameter, moment)
        return utils.safe_get_full_fp32_param(parameter)

    @torch.no_grad()
    def _set_full_tensor(self, parameter: nn.Parameter, moment: str | None, flat_tensor: torch.Tensor) -> None:
        from deepspeed import utils

        if self._zero_stage == 0:
            self._get_full_tensor(parameter, moment).copy_(flat_tensor.view(parameter.shape))
        elif self._zero_stage == 3:
            # Its setters for full tensors fail on a size that is not divisible by the worker count.
            partition = self._slice_local_partition(parameter, flat_tensor)
            if moment:
                utils.safe_set_local_optimizer_state(parameter, partition, moment)
            else:
                utils.safe_set_local_fp32_param(parameter, partition)
        elif moment:
            utils.safe_set_full_optimizer_state(parameter, flat_tensor.view(parameter.shape), moment)
        else:
            utils.safe_set_full_fp32_param(parameter, flat_tensor.view(parameter.shape))

    def _slice_local_partition(self, parameter: nn.Parameter, flat_tensor: torch.Tensor) -> torch.Tensor:
        """Return this worker's ZeRO 3 partition of `flat_tensor`, padded with zeros."""
        partition_size = parameter.ds_tensor.numel()  # type: ignore[attr-defined]
        padding_size = partition_size * self._world_size - flat_tensor.numel()
        return nn.functional.pad(flat_tensor, (0, padding_size)).split(partition_size)[self._rank]
