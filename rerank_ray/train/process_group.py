"""Join Ray Train's workers in a torch process group.

Ray's torch backend opens its rendezvous port on every interface, even if Ray itself binds only to loopback.
"""

import os
import socket
from typing import TYPE_CHECKING

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from rerank_ray.runtime.resources import WorkerPlan

if TYPE_CHECKING:
    import torch


def join_process_group(workers: WorkerPlan) -> torch.device:
    """Initialize `torch.distributed` on this worker, and return its device."""
    import torch
    from ray.train.torch import get_device
    from torch import distributed

    train_context = ray.train.get_context()
    rank = train_context.get_world_rank()
    world_size = train_context.get_world_size()
    device = get_device() if workers.gpus_per_worker and torch.cuda.is_available() else torch.device("cpu")
    torch.set_num_threads(workers.cpus_per_worker)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        local_rank = device.index
    else:
        local_rank = train_context.get_local_rank()
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(local_rank), DS_ACCELERATOR=device.type
    )

    node_address = ray.util.get_node_ip_address()
    address_family = socket.AF_INET6 if ":" in node_address else socket.AF_INET
    listener = socket.create_server((node_address, 0), family=address_family) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2] if listener else None)
    listener_descriptor = listener.detach() if listener else None
    store = distributed.TCPStore(host, port, world_size, is_master=rank == 0, master_listen_fd=listener_descriptor)
    backend_name = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend_name, store=store, rank=rank, world_size=world_size)
    return device
