"""Fuse GELU into the preceding linear layer, which applies it while its outputs are in the cache."""

from collections.abc import Callable

from torch import nn

from rerank_ray.model.backends.activations import is_gelu

# The attribute names of a linear layer and its activation, and the number of chunks that the layer's outputs are split
# into. GELU applies to the first chunk.
_FUSION_PATTERNS = (("dense", "intermediate_act_fn", 1), ("Wi", "act", 2))


def fuse_gelu(model: nn.Module, can_fuse: Callable[[nn.Linear, int], bool]) -> None:
    """Move each GELU into its linear layer if `can_fuse(layer, gelu_output_count)`, by setting that attribute."""
    for module in model.modules():
        for linear_name, activation_name, chunk_count in _FUSION_PATTERNS:
            layer = getattr(module, linear_name, None)
            if not isinstance(layer, nn.Linear) or not is_gelu(getattr(module, activation_name, None)):
                continue
            gelu_output_count = layer.out_features // chunk_count
            if can_fuse(layer, gelu_output_count):
                layer.gelu_output_count = gelu_output_count  # type: ignore[assignment]
                setattr(module, activation_name, nn.Identity())
