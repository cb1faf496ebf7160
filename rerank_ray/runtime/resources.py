"""The maximum size of the cluster, and the number of workers that a stage requests."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Mapping

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rerank_ray.errors import UserError
from rerank_ray.runtime import ray_internals

UNLIMITED = 10_000
PROBE_TIMEOUT_SECONDS = 120
NODE_TYPES_VARIABLE = "RERANK_RAY_NODES"
SIMULATED_GPUS_VARIABLE = "RERANK_RAY_SIMULATED_GPUS"


@dataclasses.dataclass(frozen=True)
class NodeType:
    cpus_per_node: int
    gpus_per_node: int
    node_count: int


@dataclasses.dataclass(frozen=True)
class WorkerPlan:
    count: int
    cpus_per_worker: int
    gpus_per_worker: int  # 0 or 1


def get_node_types() -> list[NodeType]:
    """Return the nodes that the autoscaler may start or the live nodes, whichever have more GPUs, then more CPUs.

    The live nodes alone are not enough: a cluster whose head has no GPUs may still scale up to GPU nodes.
    """
    node_types = _read_autoscaler_node_types(ray.get_runtime_context().gcs_address)
    autoscaler_nodes = [node_type for node_type in node_types if node_type.node_count]
    return max(_get_live_nodes(), autoscaler_nodes, key=lambda nodes: (_count_gpus(nodes), _count_cpus(nodes)))


def get_max_cpu_count() -> int:
    """Return the number of CPUs that the cluster can scale up to. Raise UserError if it is 0."""
    cpu_count = _count_cpus(get_node_types())
    if cpu_count == 0:
        raise UserError(
            "this job needs at least 1 CPU, but the cluster has none and is not known to autoscale. "
            f"Add a worker node, or on KubeRay list the worker groups in {NODE_TYPES_VARIABLE}."
        )
    return cpu_count


def plan_workers(
    setting_name: str, requested_count: int | None, *, cpu_default_count: int | None = None, max_count: int = UNLIMITED
) -> WorkerPlan:
    """Plan `requested_count` workers, limited to `max_count`, the number for which there is work.

    The default is one worker per GPU. If the cluster can have no GPUs, it is `cpu_default_count`, or else one worker
    per CPU. Raises UserError, citing `setting_name`, if `requested_count` workers can never be scheduled.
    """
    get_max_cpu_count()  # raises if there are no CPUs
    node_types = [node_type for node_type in get_node_types() if node_type.cpus_per_node]
    gpus_per_worker = min(_count_gpus(node_types), 1)
    node_types = [node_type for node_type in node_types if node_type.gpus_per_node >= gpus_per_worker]
    capacity = _compute_worker_capacity(node_types, 1, gpus_per_worker)
    if requested_count is not None and requested_count > capacity:
        resource_name = "GPUs, each with a CPU" if gpus_per_worker else "CPUs"
        raise UserError(
            f"{setting_name}={requested_count} needs {requested_count} {resource_name}, but this cluster can never "
            f"have more than {capacity}. Set {setting_name}={capacity} or add nodes."
        )

    if requested_count:
        worker_count = requested_count
    elif cpu_default_count and not gpus_per_worker:
        worker_count = cpu_default_count
    else:
        worker_count = capacity
    worker_count = max(1, min(worker_count, max_count))

    # Give each worker as many CPUs as still let all workers fit, up to a node's CPUs per GPU.
    max_cpus_per_worker = math.ceil(
        max(node_type.cpus_per_node / max(node_type.gpus_per_node, 1) for node_type in node_types)
    )
    cpus_per_worker = next(
        cpu_count
        for cpu_count in range(max_cpus_per_worker, 0, -1)
        if _compute_worker_capacity(node_types, cpu_count, gpus_per_worker) >= worker_count
    )
    return WorkerPlan(worker_count, cpus_per_worker, gpus_per_worker)


def count_schedulable_workers(plan: WorkerPlan) -> int:
    """Return how many of the planned workers fit on the live nodes, but at least 1."""
    capacity = _compute_worker_capacity(_get_live_nodes(), plan.cpus_per_worker, plan.gpus_per_worker)
    return max(min(capacity, plan.count), 1)


def count_concurrent_plans(plan: WorkerPlan) -> int:
    """Return how many groups of the planned workers fit on the cluster at its maximum size, but at least 1."""
    return max(_compute_worker_capacity(get_node_types(), plan.cpus_per_worker, plan.gpus_per_worker) // plan.count, 1)


def spans_nodes(plan: WorkerPlan) -> bool:
    """Return whether the planned workers need more than one node."""
    single_nodes = [dataclasses.replace(node_type, node_count=1) for node_type in get_node_types()]
    return all(
        _compute_worker_capacity([node], plan.cpus_per_worker, plan.gpus_per_worker) < plan.count
        for node in single_nodes
    )


def count_lost_nodes() -> int:
    """Count the dead nodes, except those that the autoscaler removed because they were idle."""
    return sum(not node["Alive"] and not ray_internals.was_removed_when_idle(node) for node in ray.nodes())


def probe_nodes() -> None:
    """Block until each node has run a task, or Ray has marked it as dead. That can be long after its last heartbeat."""
    probe = ray.remote(num_cpus=0, max_retries=1)(lambda: None)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
    probe_refs = [probe.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    ray.wait(probe_refs, num_returns=len(probe_refs), timeout=PROBE_TIMEOUT_SECONDS)


def check_assigned_gpu() -> None:
    """On a worker, raise UserError if Ray has assigned it a GPU that torch cannot use."""
    import torch

    # Ray also counts Apple's GPU, for which there is no backend.
    if not ray.get_gpu_ids() or sys.platform == "darwin" or os.environ.get(SIMULATED_GPUS_VARIABLE) == "1":
        return
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # the first comes from a build without CUDA
        raise UserError(
            f"a worker on {ray.util.get_node_ip_address()} was given a GPU, but torch {torch.__version__} cannot use "
            f"it: {error}. Install a driver and a build of torch that match, and check LD_LIBRARY_PATH in a container. "
            "To run on CPUs, set CUDA_VISIBLE_DEVICES to an empty value where Ray starts."
        ) from None


def _compute_worker_capacity(node_types: list[NodeType], cpus_per_worker: int, gpus_per_worker: int) -> int:
    capacity = 0
    for node_type in node_types:
        cpu_slots = node_type.cpus_per_node // cpus_per_worker
        gpu_slots = node_type.gpus_per_node if gpus_per_worker else UNLIMITED
        capacity += node_type.node_count * min(cpu_slots, gpu_slots)
    return capacity


def _get_live_nodes() -> list[NodeType]:
    return [_make_node_type(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


@functools.cache
def _read_autoscaler_node_types(gcs_address: str) -> list[NodeType]:
    """Read the node types from `NODE_TYPES_VARIABLE`, else from Ray's state, else from the autoscaler's config file.

    Open-source Ray does not publish its autoscaler's node types, hence the file. KubeRay has no such file, hence the
    variable.
    """
    if node_types_yaml := os.environ.get(NODE_TYPES_VARIABLE):
        try:
            return [_make_node_type(group, int(group["max_workers"])) for group in yaml.safe_load(node_types_yaml)]
        except yaml.YAMLError, TypeError, KeyError, ValueError, AttributeError:
            raise UserError(
                f"{NODE_TYPES_VARIABLE} must be a list such as [{{CPU: 32, GPU: 4, max_workers: 2}}], "
                f"but is {node_types_yaml}"
            ) from None
    node_groups = ray_internals.read_node_groups()
    if node_groups is not None:
        return [
            _make_node_type(group.resources, UNLIMITED if group.max_count < 0 else group.max_count)
            for group in node_groups
        ]
    autoscaler_config = ray_internals.read_autoscaler_config(gcs_address)
    cluster_max_workers = autoscaler_config.get("max_workers", UNLIMITED)
    node_types = []
    for name, node_config in autoscaler_config.get("available_node_types", {}).items():
        node_count = min(node_config.get("max_workers", cluster_max_workers), cluster_max_workers)
        if name == autoscaler_config["head_node_type"]:
            node_count += 1  # max_workers excludes the head
        node_types.append(_make_node_type(node_config.get("resources", {}), node_count))
    return node_types


def _make_node_type(resources: Mapping[str, float], node_count: int) -> NodeType:
    return NodeType(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), node_count)


def _count_cpus(node_types: list[NodeType]) -> int:
    return sum(node_type.cpus_per_node * node_type.node_count for node_type in node_types)


def _count_gpus(node_types: list[NodeType]) -> int:
    return sum(node_type.gpus_per_node * node_type.node_count for node_type in node_types)
