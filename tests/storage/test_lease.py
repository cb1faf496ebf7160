import subprocess
import sys

import pytest

from rerank_ray import UserError
from rerank_ray.storage.output_directory import OutputDirectory
from tests.storage.helpers import publish_files

HOLD_LEASE_SCRIPT = """
import sys
from rerank_ray.storage.output_directory import OutputDirectory

with OutputDirectory(sys.argv[1]).hold_lease():
    print(flush=True)
    input()
"""


@pytest.fixture
def holder_process(tmp_path):
    """A running process that holds the lease on `tmp_path`."""
    command = [sys.executable, "-c", HOLD_LEASE_SCRIPT, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_lease_of_running_process_raises_user_error(tmp_path, holder_process):
    output = OutputDirectory(str(tmp_path))
    with pytest.raises(UserError, match=f"another job .process {holder_process.pid}"), output.hold_lease():
        pass


def test_lease_of_killed_process_is_taken_over(tmp_path, holder_process):
    holder_process.kill()
    holder_process.wait()
    output = OutputDirectory(str(tmp_path))
    with output.hold_lease():
        publish_files(output, "new", ["data/a"])
    assert output.is_current("stage", "new")
