"""Replace a model's layers with subclasses that share their parameters, so that the weights keep their names."""

from collections.abc import Callable
from typing import Self

from torch import nn


def replace_layers(model: nn.Module, make_replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replace each submodule for which `make_replacement` returns a module, under all of its names."""
    replacements = {layer: make_replacement(layer) for layer in model.modules()}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        replacement = replacements[layer]
        if replacement is not None:
            model.set_submodule(name, replacement.train(layer.training))


class ReplacementLinear(nn.Linear):
    @classmethod
    def from_layer(cls, layer: nn.Linear) -> Self:
        # The meta device allocates nothing and draws no random numbers.
        replacement = cls(layer.in_features, layer.out_features, device="meta")
        replacement.weight = layer.weight
        replacement.bias = layer.bias
        return replacement


class ReplacementLayerNorm(nn.LayerNorm):
    @classmethod
    def from_layer(cls, layer: nn.LayerNorm) -> Self:
        replacement = cls(list(layer.normalized_shape), layer.eps, layer.elementwise_affine, device="meta")
        replacement.weight = layer.weight
        replacement.bias = layer.bias
        return replacement
