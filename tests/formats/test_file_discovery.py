"""Each file of an input directory is read or named as skipped, and no run's output is read."""

import shutil

import pytest

import rerank_ray
from rerank_ray import UserError, pipeline
from rerank_ray.formats import file_discovery
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory
from tests.storage.helpers import publish_files


def write_files(directory, *relative_paths):
    for relative_path in relative_paths:
        filesystem.write_text(f"{directory}/{relative_path}", "")


def write_output(directory):
    output = OutputDirectory(str(directory))
    with output.hold_lease():
        publish_files(output, "a", ["dataset/train/a.csv", "report.html"])
        output.save_recipe("")
    write_files(directory, "run.log", "teacher_scores/a.parquet")


def discover_paths(directory, pattern=""):
    urls, skipped = file_discovery.discover_table_files(f"{directory}/{pattern}")
    return [url.removeprefix(f"{directory}/") for url in urls], sorted(file.path for file in skipped)


def test_each_file_is_read_or_named(tmp_path):
    skipped_paths = ["2025.txt", "2026.xls", "_2024.csv", "old/stats.json"]
    write_files(tmp_path, "2023.csv", "2027.CSV", ".git/a.json", ".git/b/c", *skipped_paths)
    assert discover_paths(tmp_path) == (["2023.csv", "2027.CSV"], [".git/", *skipped_paths])


def test_many_skipped_files_do_not_hide_one_of_another_type(tmp_path):
    write_files(tmp_path, "z.txt", *(f"{index}.jpg" for index in range(25)))
    with pytest.raises(UserError, match=r"contains no table.*5 more with the extension 'jpg', z\.txt"):
        file_discovery.find_table_files(str(tmp_path))


@pytest.mark.parametrize("pattern", ["", "**/*.csv"])
def test_output_directories_are_skipped(tmp_path, pattern):
    write_files(tmp_path, "faq.csv", "runs/first/.work/claim.json", "runs/first/teacher_scores/a.csv")
    write_files(tmp_path, "runs/done2/a.csv", "runs/done2/run.log", "runs/done2/recipe.yaml")
    write_output(tmp_path / "runs/done")
    shutil.copytree(tmp_path / "runs/done", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    paths, skipped_paths = discover_paths(tmp_path, pattern)
    assert paths == ["faq.csv", "runs/done2/a.csv"]
    assert [path for path in skipped_paths if path.endswith("/")] == ["copy/", "runs/done/", "runs/first/"]
    assert "runs/done/report.html" not in file_discovery.list_input_files(str(tmp_path))


def test_input_beside_the_output_is_read(tmp_path):
    write_files(tmp_path, "faq.csv", "dataset/mine.csv")
    write_output(tmp_path)
    assert file_discovery.find_table_files(str(tmp_path)) == [f"{tmp_path}/dataset/mine.csv", f"{tmp_path}/faq.csv"]


@pytest.mark.parametrize("path", ["a/dataset", "a/dataset/**/*.csv", "*/dataset/train/*.csv"])
def test_explicit_path_into_an_output_is_read(tmp_path, path):
    write_output(tmp_path / "a")
    assert file_discovery.find_table_files(f"{tmp_path}/{path}") == [f"{tmp_path}/a/dataset/train/a.csv"]


def test_rerun_with_the_output_inside_the_source_is_up_to_date(cluster, tmp_path, capfd):
    for file_name in ("2023.csv", "_2024.csv", "2025.txt"):
        (tmp_path / file_name).write_text(f"query,passage,label\nwhat is {file_name},a table,1\n")
    source = {"kind": "pairs", "path": [str(tmp_path), str(tmp_path / "2025.txt")]}
    recipe = {"output": str(tmp_path / "runs/faq"), "curate": {"sources": {"faq": source}}}
    pipeline.dry_run(recipe)
    assert "_2024.csv" in "".join(capfd.readouterr())
    assert rerank_ray.build(recipe)["curate"]["read"] == 2

    write_files(tmp_path, "2026.xls")
    capfd.readouterr()
    rerank_ray.build(recipe)
    printed = "".join(capfd.readouterr())
    assert "curate: up to date" in printed
    assert "_2024.csv" in printed and "2026.xls" in printed and "2025.txt" not in printed
