import pytest

from rerank_ray import UserError
from rerank_ray.storage import filesystem, shared_paths


def test_file_that_was_digested_in_a_scope_must_exist_on_workers(tmp_path):
    path = tmp_path / "input.txt"
    path.write_text("text")
    with shared_paths.require_shared_paths():
        filesystem.compute_digest(str(path))
        check_shared_paths = shared_paths.make_shared_path_check()
    path.unlink()
    with pytest.raises(UserError, match="does not share"):
        check_shared_paths()


def test_digest_outside_a_scope_registers_nothing(tmp_path):
    path = tmp_path / "input.txt"
    path.write_text("text")
    filesystem.compute_digest(str(path))
    assert shared_paths.make_shared_path_check().args == ((),)
