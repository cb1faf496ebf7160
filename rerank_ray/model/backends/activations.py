"""Identify the activation modules that a backend can fuse into a neighbouring layer."""

from torch import nn


def is_gelu(activation: nn.Module | None) -> bool:
    """Return whether `activation` is transformers' exact GELU."""
    return type(activation).__name__ == "GELUActivation"
