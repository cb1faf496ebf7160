import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

KERNEL_SOURCE = """
from rerank_ray import numba_cache

@numba_cache.njit()
def increment(value):
    return value + 1
"""
PRINT_CACHE_HIT_COUNT = """
from rerank_ray import example_kernel
example_kernel.increment(1)
print(example_kernel.__file__, len(example_kernel.increment.stats.cache_hits))
"""


def copy_package(parent_directory):
    package_directory = shutil.copytree(ROOT / "rerank_ray", parent_directory / "rerank_ray")
    (package_directory / "example_kernel.py").write_text(KERNEL_SOURCE)
    return package_directory


def count_cache_hits(package_directory, home_directory):
    """Call the example kernel in a new process, whose Numba cache is under `home_directory`."""
    overrides = {"HOME": str(home_directory), "XDG_CACHE_HOME": str(home_directory), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-c", PRINT_CACHE_HIT_COUNT]
    stdout = subprocess.check_output(command, cwd=package_directory.parent, env=os.environ | overrides, text=True)
    assert stdout.startswith(str(package_directory))
    return int(stdout.split()[-1])


@pytest.fixture(scope="module")
def home_with_cache(tmp_path_factory):
    home_directory = tmp_path_factory.mktemp("home")
    assert count_cache_hits(copy_package(home_directory / "original"), home_directory) == 0
    return home_directory


def test_copy_of_the_package_reuses_the_cache(home_with_cache, tmp_path):
    assert count_cache_hits(copy_package(tmp_path), home_with_cache) == 1


def test_change_to_another_module_invalidates_the_cache(home_with_cache, tmp_path):
    package_directory = copy_package(tmp_path)
    with open(package_directory / "errors.py", "a") as file:
        file.write("# a change")
    assert count_cache_hits(package_directory, home_with_cache) == 0


def test_kernel_runs_without_a_writable_cache_directory(tmp_path):
    package_directory = copy_package(tmp_path)
    # A file in place of each directory, because permissions do not restrict root.
    shutil.rmtree(package_directory / "__pycache__", ignore_errors=True)
    (package_directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    assert count_cache_hits(package_directory, tmp_path / "home") == 0
