"""Run tasks concurrently on a CPU with one torch thread each, since small operations parallelize poorly."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

_pool_startup_lock = threading.Lock()


def map_in_thread_pool[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` on `torch.get_num_threads()` threads.

    With at most half as many items as threads, they run sequentially in the caller, where each may use all threads.
    """
    # A thread whose first torch call came during a pool's startup would be limited to one torch thread.
    with _pool_startup_lock:
        thread_count = torch.get_num_threads()
        pool = _get_pool(thread_count, os.getpid()) if 1 < thread_count < 2 * len(items) else None
    if pool is None:
        return list(map(function, items))
    return list(pool.map(function, items))


def run_in_new_thread(function: Callable[[], None]) -> None:
    """Run `function` in a temporary thread and wait for it.

    A thread that has run an OpenMP parallel region hangs if it starts another one after a fork.
    """
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


@functools.cache
def _get_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key, since a forked process inherits none of its parent's threads."""
    pool = ThreadPoolExecutor(thread_count, "rerank-ray")
    startup_barrier = threading.Barrier(thread_count)

    def initialize_thread(_: int) -> None:
        torch.get_num_threads()  # torch initializes a thread on first use, which would undo the next line
        torch.set_num_threads(1)
        startup_barrier.wait()

    list(pool.map(initialize_thread, range(thread_count)))
    torch.set_num_threads(thread_count)  # the last call also sets the default for threads that start later
    return pool
