"""Check a run's models on workers, whose import of transformers and torch then serves the stages too."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import ray

from rerank_ray.errors import UserError
from rerank_ray.runtime import parallel
from rerank_ray.runtime.stage import ModelCheck

MAX_TASK_COUNT = 2


def run_model_checks(checks: Sequence[ModelCheck]) -> None:
    """Raise the error of the first of `checks` that fails."""

    def run_checks(indices: range) -> Iterator[pa.Table]:
        with parallel.pause_gc():
            for index in indices:
                try:
                    checks[index]()
                except UserError as error:
                    yield parallel.pack_values((index, str(error)))

    if not checks:
        return
    batches = [range(start, len(checks), MAX_TASK_COUNT) for start in range(min(MAX_TASK_COUNT, len(checks)))]
    # On the driver's node and without a CPU, so that an error does not wait for the autoscaler.
    node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    dataset = parallel.read_tables(run_checks, batches, num_cpus=0, label_selector=node_selector)
    if failures := list(parallel.iter_results(dataset)):
        _, message = min(failures)
        raise UserError(message)
