"""Mutual exclusion of jobs on an output directory, through a lease file that its holder renews periodically."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import TypedDict

import psutil

from rerank_ray.errors import UserError
from rerank_ray.storage import filesystem

RENEWAL_INTERVAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


class LeaseRecord(TypedDict, total=False):
    """The content of the lease file. It is empty between the file's creation and its first write."""

    id: str
    machine: str
    pid: int
    renewed: float  # Unix time


def _get_machine_id() -> str:
    """Identify the host and the container, since process ids are comparable only within both."""
    return f"{socket.gethostname()} {psutil.Process(1).create_time():.0f}"


class Lease:
    def __init__(self, url: str) -> None:
        self.url = url
        self._owner = LeaseRecord(id=uuid.uuid4().hex, machine=_get_machine_id(), pid=os.getpid())
        self._stop_event = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_stopped, daemon=True)

    def acquire(self) -> None:
        """Create the lease file, replacing an expired one. Raise UserError if a running job holds the lease."""
        while not self._try_create_file():
            holder = self._read_holder()
            if holder is not None and self._is_holder_alive(holder):
                hostname = holder.get("machine", "?").split()[0]
                output_root = self.url.rsplit("/", 2)[0]
                raise UserError(
                    f"another job (process {holder.get('pid')} on {hostname}) is writing to {output_root}. "
                    "Wait for it, stop it or choose another output."
                )
            if holder == self._read_holder():
                filesystem.remove_file(self.url)
        self._renewal_thread.start()

    def release(self) -> None:
        self._stop_event.set()
        self._renewal_thread.join()
        if self._is_held():
            filesystem.remove_file(self.url)

    def check_held(self) -> None:
        """Raise UserError if the lease was lost, as it can be by a long-suspended job, which must not publish."""
        if not self._is_held():
            raise UserError(f"another job has taken over the lease {self.url}; this job stops without publishing")

    def _serialize_record(self) -> str:
        return json.dumps(self._owner | {"renewed": time.time()})

    def _try_create_file(self) -> bool:
        """Return False if the lease file already exists."""
        try:
            with filesystem.open_file(self.url, "xb") as file:
                file.write(self._serialize_record().encode())
        except FileExistsError:
            if not filesystem.is_local(self.url) or os.path.isdir(os.path.dirname(self.url)):
                return False
            raise  # a file has the name of the parent directory
        except OSError:
            # On a full disk, this process creates the file but cannot write the record.
            if filesystem.is_local(self.url) and self._read_holder() == {}:
                filesystem.remove_file(self.url)
            raise
        return True

    def _read_holder(self) -> LeaseRecord | None:
        """Return None if there is no lease file."""
        try:
            return filesystem.read_json(self.url)
        except ValueError:  # created, but not yet written
            return {}

    def _is_held(self) -> bool:
        holder = self._read_holder() or {}
        return holder.get("id") == self._owner["id"]

    def _is_holder_alive(self, holder: LeaseRecord) -> bool:
        if holder.get("machine") == self._owner["machine"]:
            try:
                process = psutil.Process(holder["pid"])
                # A process that started after the last renewal has reused the holder's id.
                return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= holder["renewed"] + 2
            except psutil.NoSuchProcess:
                return False
        # Poll for a renewal instead of comparing timestamps, since the clocks of two machines may differ.
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 10)
            current_holder = self._read_holder()
            if current_holder != holder:
                return current_holder is not None
        return False

    def _renew_until_stopped(self) -> None:
        while not self._stop_event.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(Exception):  # each storage client has its own error types; the next renewal may succeed
                if self._is_held():
                    filesystem.write_text(self.url, self._serialize_record())
