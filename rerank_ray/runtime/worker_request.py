"""The worker count that a recipe asks for. Stages create it before Ray is imported."""

from typing import NamedTuple


class WorkerRequest(NamedTuple):
    setting_name: str  # for the error message if the workers can never be scheduled
    worker_count: int | None  # None is the default for the cluster
