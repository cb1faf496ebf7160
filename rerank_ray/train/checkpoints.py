"""Save and load checkpoints. Each is one safetensors file, so an incomplete one fails to open."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rerank_ray.errors import UserError
from rerank_ray.storage import filesystem

FORMAT_VERSION = "1"
RETAINED_CHECKPOINT_COUNT = 2
MIN_INTERVAL_SECONDS = 120
MAX_STALL_FRACTION = 0.02  # of the training time, for gathering the tensors

type TensorGroups = Mapping[str, Mapping[str, torch.Tensor]]


class Checkpoint(NamedTuple):
    """An open checkpoint. Its tensors are named `group/name`, and are read on demand."""

    file: safe_open
    state: dict[str, Any]  # the JSON given to `save_checkpoint`
    kept_rows: Mapping[str, torch.Tensor]  # the row indices of each pruned tensor, by name

    def read_tensor(self, group: str, name: str) -> torch.Tensor:
        tensor = self.file.get_tensor(f"{group}/{name}")
        # A release that ran this architecture with padding stored its whole embedding.
        if name in self.kept_rows and len(tensor) > len(self.kept_rows[name]):
            return tensor[self.kept_rows[name]]
        return tensor

    def list_tensor_names(self, group: str) -> list[str]:
        prefix = f"{group}/"
        keys = self.file.keys()
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


class CheckpointWriter:
    """Writes one checkpoint at a time in a background thread, so that no worker waits for storage."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        self._due_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time and (self._write is None or self._write.done())

    def submit_checkpoint(
        self, step: int, gather_tensors: Callable[[], TensorGroups], state: Mapping[str, object]
    ) -> None:
        """`gather_tensors` must return copies. It is called after the previous write has released its own."""
        self.wait_for_write()
        start_time = time.monotonic()
        self._write = self._executor.submit(save_checkpoint, self._directory, step, gather_tensors(), state)
        stall_seconds = time.monotonic() - start_time
        self._due_time = time.monotonic() + max(MIN_INTERVAL_SECONDS, stall_seconds / MAX_STALL_FRACTION)

    def wait_for_write(self) -> None:
        """Raise the error of the last write, if it failed."""
        write, self._write = self._write, None
        if write:
            write.result()


def save_checkpoint(directory: str, step: int, tensor_groups: TensorGroups, state: Mapping[str, object]) -> None:
    """Write the checkpoint of `step`, then delete the older ones beyond `RETAINED_CHECKPOINT_COUNT`."""
    tensors = {}
    for group, group_tensors in tensor_groups.items():
        for name, tensor in group_tensors.items():
            tensors[f"{group}/{name}"] = tensor
    file_name = f"step-{step:09}.safetensors"
    with filesystem.use_local_path(f"{directory}/{file_name}", "w") as path:
        try:
            save_file(tensors, path, {"format": FORMAT_VERSION, "state": json.dumps(state)})
        except SafetensorError as error:
            filesystem.remove_file(path)  # on a full disk, this frees the space to report the error
            raise OSError(f"{path}: {error}") from None
    names_up_to_step = [name for name in _list_checkpoint_files(directory) if name <= file_name]
    for name in names_up_to_step[RETAINED_CHECKPOINT_COUNT:]:
        filesystem.remove_file(f"{directory}/{name}")


@contextmanager
def open_latest_checkpoint(
    directory: str, kept_rows: Mapping[str, torch.Tensor] | None = None
) -> Iterator[Checkpoint | None]:
    """Yield the newest readable checkpoint in `directory`, or None if there is none."""
    for file_name in _list_checkpoint_files(directory):
        url = f"{directory}/{file_name}"
        with filesystem.use_local_path(url, "r") as path:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                print(f"{url} is damaged and is passed over: {error}")
                continue
            metadata = file.metadata()
            if metadata["format"] != FORMAT_VERSION:
                raise UserError(
                    f"{url} has checkpoint format {metadata['format']}, but this version of rerank_ray reads "
                    f"format {FORMAT_VERSION}. Upgrade to resume from it."
                )
            yield Checkpoint(file, json.loads(metadata["state"]), kept_rows or {})
            return
    yield None


def _list_checkpoint_files(directory: str) -> list[str]:
    """Return the file names, newest first."""
    return [
        name for name in reversed(filesystem.list_directory(directory)) if re.fullmatch(r"step-\d+\.safetensors", name)
    ]
