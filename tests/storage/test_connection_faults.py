import threading
import time

import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError
from moto.server import ThreadedMotoServer

from rerank_ray.storage import filesystem, lease
from tests.support.cluster import find_free_port, wait_until


@pytest.fixture
def stopped_s3_server(bucket, monkeypatch):
    """A second server with the same buckets, to which new clients connect."""
    filesystem.write_text(f"{bucket}/outage", "content")
    port = find_free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's own retries would cover a short outage
    s3fs.S3FileSystem.clear_instance_cache()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    yield server
    server.stop()
    s3fs.S3FileSystem.clear_instance_cache()


def test_s3_read_survives_refused_connections(bucket, stopped_s3_server):
    filesystem.get_filesystem(bucket).connect()  # creates the client, which takes longer than the outage
    threading.Timer(0.3, stopped_s3_server.start).start()
    assert filesystem.read_bytes(f"{bucket}/outage") == b"content"


def test_lease_is_renewed_after_an_error_of_the_storage_client(tmp_path, monkeypatch):
    errors = [EndpointConnectionError(endpoint_url="s3")]
    write_text = filesystem.write_text

    def write_after_errors(url, text):
        if errors:
            raise errors.pop()
        write_text(url, text)

    monkeypatch.setattr(filesystem, "write_text", write_after_errors)
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_SECONDS", 0.01)
    held_lease = lease.Lease(str(tmp_path / "lease"))
    held_lease.acquire()
    acquisition_time = time.time()
    assert wait_until(lambda: filesystem.read_json(held_lease.url)["renewed"] > acquisition_time, timeout_seconds=10)
    held_lease.release()
