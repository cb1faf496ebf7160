import os

import pytest

from rerank_ray import UserError
from rerank_ray.console import log_capture
from rerank_ray.errors import redact_secrets
from rerank_ray.runtime import cluster
from tests.support.cluster import find_free_port


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "s3://k:a/b@c/x abfs://c/x?sig=S hf://datasets/a/b@main",
            "s3://***@c/x abfs://c/x?*** hf://datasets/a/b@main",
        ),
        (
            "at s3://key:secret@bucket/a and https://host/a.csv?token=abc.",
            "at s3://***@bucket/a and https://host/a.csv?***",
        ),
    ],
)
def test_secrets_in_urls_are_redacted(text, expected):
    assert redact_secrets(text) == expected


def test_secrets_written_to_stderr_are_redacted_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    with log_capture.capture_output(str(tmp_path / "run.log")):
        os.write(2, b"GET https://host/a.csv?X-Amz-Signature=abc123 with hf_abcdefghij failed\n")
    assert (tmp_path / "run.log").read_text() == "GET https://host/a.csv?*** with *** failed\n"


def test_unreachable_cluster_raises_user_error():
    with pytest.raises(UserError, match="no Ray cluster answers"):
        cluster._check_address_reachable(f"127.0.0.1:{find_free_port()}")
