"""One recipe file takes raw text sources to a trained, evaluated cross-encoder reranker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rerank_ray.errors import NoGainError, UserError

if TYPE_CHECKING:
    from rerank_ray.model.reranker import Reranker
    from rerank_ray.pipeline import build

__all__ = ["NoGainError", "Reranker", "UserError", "build"]

_LAZY = {"Reranker": "rerank_ray.model.reranker", "build": "rerank_ray.pipeline"}


def __getattr__(name: str) -> Any:
    # torch and Ray take seconds to import, so these names are imported on first use.
    if name not in _LAZY:
        raise AttributeError(f"module 'rerank_ray' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
