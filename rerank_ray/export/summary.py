"""The summary of the export stage. Manifests store its keys."""

from typing import NotRequired, TypedDict


class ExportSummary(TypedDict):
    error: float  # the maximum absolute difference between the logits of the graph and of `Reranker`
    inputs: list[str]  # the graph's input names
    uses_trained: bool
    trained: NotRequired[str]  # the train stage's fingerprint, from `Stage.depends_on`
