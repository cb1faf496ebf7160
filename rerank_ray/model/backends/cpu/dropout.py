"""Fast dropout on a CPU, where torch's random number generator costs more than a small model's arithmetic."""

import torch
from torch import nn


class Dropout(nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu:
            return super().forward(input)
        from rerank_ray.model.backends.cpu.kernels import elementwise

        return elementwise.Dropout.apply(input, self.p, elementwise.draw_seed())
