"""Uses of Ray's private and developer APIs. Check each of them when raising Ray's upper version bound.

Ray is imported inside the functions, because `cluster` must set environment variables before its first import.
"""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import yaml

if TYPE_CHECKING:
    from ray.data import Dataset
    from ray.train import RunConfig, ScalingConfig, UserCallback

LOOPBACK_INIT_OPTIONS = {"_node_ip_address": "127.0.0.1"}  # for `ray.init`


class NodeGroup(NamedTuple):
    resources: dict[str, float]  # of one node
    max_count: int  # negative if unlimited


class _NodeTypeConfig(TypedDict, total=False):
    resources: dict[str, float]
    max_workers: int


class AutoscalerConfig(TypedDict, total=False):
    available_node_types: dict[str, _NodeTypeConfig]
    head_node_type: str
    max_workers: int


@contextmanager
def disable_multi_node_mode() -> Iterator[None]:
    """Keep Ray on loopback even if the calling program imported it before the environment was set.

    Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this constant once, on import.
    """
    import ray

    ray_constants = ray._private.ray_constants
    original_value = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = original_value


def read_node_groups() -> list[NodeGroup] | None:
    """Return the node groups in Ray's state, or None if the autoscaler has not reported them."""
    import ray

    cluster_config = ray._private.state.state.get_cluster_config()
    if not cluster_config:
        return None
    return [NodeGroup(dict(group.resources), group.max_count) for group in cluster_config.node_group_configs]


def was_removed_when_idle(node: Mapping[str, object]) -> bool:
    """`node` is an entry of `ray.nodes()`."""
    from ray.core.generated.common_pb2 import NodeDeathInfo

    return node["DeathReason"] == NodeDeathInfo.AUTOSCALER_DRAIN_IDLE


def read_autoscaler_config(gcs_address: str) -> AutoscalerConfig:
    """Find the file through the autoscaler's command line: a submitted job runs on the head, as the autoscaler does."""
    import psutil

    for process in psutil.process_iter(["cmdline", "cwd"]):
        arguments = process.info["cmdline"] or []
        options = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
        config_path = options.get("--autoscaling-config")
        if config_path and options.get("--gcs-address") == gcs_address:
            return yaml.safe_load(Path(process.info["cwd"] or "", os.path.expanduser(config_path)).read_text())
    return {}


def configure_dataset(dataset: Dataset, max_block_bytes: int) -> None:
    context = dataset.context
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    context.target_max_block_size = max_block_bytes
    # The hash shuffle takes seconds to set up, which is never amortized over a few large groups.
    context.shuffle_strategy = "sort_shuffle_pull_based"


def disable_progress_timeout(dataset: Dataset) -> None:
    dataset.context.execution_no_progress_timeout_s = -1


def set_upscaling_threshold(dataset: Dataset, tasks_per_actor: float) -> None:
    dataset.context.autoscaling_config.actor_pool_util_upscaling_threshold = tasks_per_actor


def keep_only_concurrency_cap(dataset: Dataset) -> None:
    """Let an operator submit tasks up to its pool size, even if they have to wait for a CPU."""
    from ray.data._internal.execution.backpressure_policy import ConcurrencyCapBackpressurePolicy

    dataset.context.set_config("backpressure_policies.enabled", [ConcurrencyCapBackpressurePolicy])


def disable_backpressure(dataset: Dataset) -> None:
    dataset.context.set_config("backpressure_policies.enabled", [])


def make_report_callback(handle_metrics: Callable[[dict[str, object]], None]) -> UserCallback:
    """Return a callback that passes what rank 0 gives to `ray.train.report` to `handle_metrics`."""
    from ray.train import UserCallback

    class ReportCallback(UserCallback):
        def after_report(self, run_context: object, metrics: list[dict[str, object]], checkpoint: object) -> None:
            handle_metrics(metrics[0])

    return ReportCallback()


def disable_report_logging() -> None:
    """On a worker, stop `ray.train.report` from printing each report. Its logger is not a child of `ray.train`."""
    from ray.train.v2._internal.execution import context

    context.logger.setLevel(logging.WARNING)


def run_train_workers(worker_function: Callable[[], None], scaling: ScalingConfig, run_config: RunConfig) -> None:
    """Run `worker_function` on Ray Train's workers, which must create their own process group."""
    # The public TorchTrainer opens its rendezvous port on every interface, and loads torch on the driver.
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class ManualRendezvousBackend(Backend):
        share_cuda_visible_devices = True

    @dataclasses.dataclass
    class ManualRendezvousConfig(BackendConfig):
        @property
        def backend_cls(self) -> type[Backend]:
            return ManualRendezvousBackend

    # A report blocks its worker until the controller has polled the previous one. The default interval is 2 s.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    trainer = DataParallelTrainer(
        worker_function, backend_config=ManualRendezvousConfig(), scaling_config=scaling, run_config=run_config
    )
    trainer.fit()
