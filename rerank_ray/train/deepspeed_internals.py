"""DeepSpeed switches that its configuration does not expose. `optimizer_state` has the other private APIs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def disable_shared_memory_collectives() -> None:
    """Its shared-memory all-reduce for CPUs takes half a minute and a C++ compiler to build; gloo needs neither."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def skip_unnecessary_all_reduce(engine: DeepSpeedEngine) -> None:
    """A single worker needs the all-reduce only under ZeRO, which moves the gradients to its partitions there."""
    engine.enable_backward_allreduce = engine.world_size > 1 or engine.zero_optimization_stage() > 0
