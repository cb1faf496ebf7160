"""Selection of a collection's files by subset and split."""

import pytest

from rerank_ray import UserError
from rerank_ray.collections.source import CollectionSource
from rerank_ray.formats.settings import CollectionSettings
from rerank_ray.runtime.stage import Context
from rerank_ray.storage.output_directory import OutputDirectory

MTEB_FILES = (
    "corpus/corpus-00000-of-00002.parquet corpus/corpus-00001-of-00002.parquet queries/queries-00000-of-00001.parquet "
)


def make_source(directory, files, settings):
    """Create the empty, space-separated `files` in `directory`, and return it as a collection source."""
    for relative_path in files.split():
        path = directory / relative_path
        path.parent.mkdir(exist_ok=True)
        path.touch()
    collection_settings = CollectionSettings(path=str(directory), **settings)
    return CollectionSource("set", collection_settings, Context(OutputDirectory(""), 0, "auto", False), "test")


@pytest.mark.parametrize(
    ("files", "settings", "expected_files", "expected_split"),
    [
        ("corpus.jsonl qrels/train.tsv qrels/test.tsv", {}, "corpus.jsonl qrels/test.tsv", "test"),
        ("corpus.jsonl qrels/dev.tsv", {}, None, "dev"),
        (
            "corpus.jsonl qrels/dev.tsv qrels/test.tsv",
            {"split": "validation"},
            "corpus.jsonl qrels/dev.tsv",
            "validation",
        ),
        ("collection.tsv qrels.dev.tsv qrels.dev.small.tsv", {"split": "dev"}, "collection.tsv qrels.dev.tsv", "dev"),
        (
            MTEB_FILES + "data/test-00000-of-00001-ab12.parquet top_ranked/top_ranked-00000-of-00001.parquet",
            {"split": "test"},
            None,
            "test",
        ),
        ("zh-corpus/a.parquet zh-TW-corpus/a.parquet", {"subset": "zh"}, "zh-corpus/a.parquet", "test"),
        (
            "passages/p.jsonl test-A/queries.jsonl test-B/queries.jsonl",
            {"split": "test-A"},
            "passages/p.jsonl test-A/queries.jsonl",
            "test-A",
        ),
        ("a-test.csv b-test.csv a-train.csv", {}, "a-test.csv b-test.csv", "test"),
    ],
)
def test_files_of_the_requested_split_are_selected(tmp_path, files, settings, expected_files, expected_split):
    source = make_source(tmp_path, files, settings)
    actual_files = [url.removeprefix(f"{tmp_path}/") for urls in source._files.urls_by_role.values() for url in urls]
    assert sorted(actual_files) == sorted((expected_files or files).split())  # None expects all files
    assert source.split == expected_split


@pytest.mark.parametrize(
    ("files", "split"),
    [
        ("qrels/train.tsv qrels/heldout.tsv", None),
        ("qrels/dl19.tsv qrels/dl20.tsv", "dl21"),
        ("qrels/train.tsv", "test"),
        ("test-A/queries.jsonl test-B/queries.jsonl", None),
        ("train/queries.jsonl", "test"),
    ],
)
def test_ambiguous_or_missing_split_raises_user_error(tmp_path, files, split):
    source = make_source(tmp_path, f"corpus.jsonl {files}", {"split": split})
    with pytest.raises(UserError, match="split"):
        source.get_fingerprint_inputs()
