"""A scorer whose weights are views of one flat parameter per optimizer group.

DeepSpeed's host time grows with the number of parameters, and a CUDA graph cannot record its hooks on them.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

from rerank_ray.model.backends.base import Forward
from rerank_ray.model.batching import Batch

ALIGNMENT = 128  # elements


class FlatScorer(nn.Module):
    def __init__(
        self, scorer: nn.Module, name_groups: Sequence[Sequence[str]], capture: Callable[[Forward], Forward]
    ) -> None:
        """Take over the parameters of `scorer` that `name_groups` lists. `capture` wraps the training pass."""
        super().__init__()
        self.scorer = scorer
        self.flat_parameters = nn.ParameterList()
        self.shapes: list[dict[str, torch.Size]] = []  # for each flat parameter, in its order
        self._attributes: dict[str, tuple[nn.Module, str]] = {}
        for names in name_groups:
            parameters = {name: scorer.get_parameter(name) for name in names}
            # Odd sizes go last, since the fast GPU kernels need aligned weights.
            ordered_names = sorted(names, key=lambda name: -math.gcd(parameters[name].numel(), ALIGNMENT))
            self.shapes.append({name: parameters[name].shape for name in ordered_names})
            self.flat_parameters.append(torch.cat([parameters[name].data.flatten() for name in ordered_names]))
            for name in names:
                module_name, _, attribute = name.rpartition(".")
                self._attributes[name] = (scorer.get_submodule(module_name), attribute)
                delattr(*self._attributes[name])
        self._captured_forward = capture(self._run_scorer)

    def forward(self, batch: Batch) -> torch.Tensor:
        forward = self._captured_forward if self.training else self._run_scorer
        return forward(batch, *_JoinGradients.apply(*self.flat_parameters))

    def _run_scorer(self, batch: Batch, *flat_tensors: torch.Tensor) -> torch.Tensor:
        for flat_tensor, shapes in zip(flat_tensors, self.shapes, strict=True):
            for name, view in split_flat_tensor(flat_tensor, shapes).items():
                setattr(*self._attributes[name], view)
        return self.scorer(batch)


class _JoinGradients(torch.autograd.Function):
    """An identity that releases all gradients at once, so that their order is the same with and without a graph.

    ZeRO 2 sums the workers' gradients in the order of arrival, and only some workers' micro-batches may fit a graph.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return parameters

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients


def split_flat_tensor(flat_tensor: torch.Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, torch.Tensor]:
    """Return a view of `flat_tensor` for each name."""
    segments = flat_tensor.split([shape.numel() for shape in shapes.values()])
    return {name: segment.view(shape) for (name, shape), segment in zip(shapes.items(), segments, strict=True)}
