import subprocess
import sys

import pytest

from rerank_ray.cli import main


def find_imported_modules(statements, module_names):
    """Return which of `module_names` a new process has imported after `statements`."""
    code = f"import sys; {statements}; print(*(name for name in {module_names!r} if name in sys.modules))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "absent.yaml"], "absent.yaml: No such file"),
        (["curate.sources.faq.path=absent.csv"], "absent.csv: no such file or directory"),
        (["curate.sources.faq.columns.query=title"], "no column 'title'. Found: 'Question', 'Answer'"),
        (["train.model=./absent"], "'./absent' is not a directory"),
        (["train.max_length=9999"], "reads at most 512 tokens"),
    ],
)
def test_user_error_exits_with_status_2_before_any_stage_runs(tmp_path, capsys, arguments, message):
    assert main(["build", f"output={tmp_path}", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "dataset").exists()


def test_loading_a_recipe_imports_no_heavy_library():
    statements = "import rerank_ray.cli, rerank_ray.recipe_loader as loader; loader.load_recipe()"
    assert find_imported_modules(statements, ["ray", "torch", "numba"]) == []


def test_score_cache_imports_neither_ray_nor_torch():
    assert find_imported_modules("import rerank_ray.inference.score_cache", ["ray", "torch"]) == []
