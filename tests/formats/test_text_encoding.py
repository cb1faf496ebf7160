import re
import shlex

import pytest
import yaml

from rerank_ray import UserError
from rerank_ray.collections.document_reader import read_document
from rerank_ray.formats.line_reader import read_first_lines
from rerank_ray.formats.text_encoding import get_codec_name, iter_encoding_errors, parse_encoding_arguments
from rerank_ray.recipe_loader import load_recipe


@pytest.mark.parametrize(
    ("url", "expected_codec"),
    [
        ("/in/a.txt", "cp1250"),
        ("/in/old/a.txt", "cp1251"),
        ("s3://bucket/old/b [1].txt", "utf-16"),
        ("https://example.com/old/a.txt?signature=a/b", "cp1251"),
        ("/in/bold/a.txt", "cp1250"),
    ],
)
def test_longest_matching_pattern_gives_the_codec(url, expected_codec):
    encoding = {"*": "cp1250", "old/*.txt": "cp1251", "old/b [1].txt": "utf-16"}
    assert get_codec_name(url, encoding) == expected_codec


def test_invalid_entries_are_reported():
    assert list(iter_encoding_errors({"": "utf-8", "a.txt": "base64"})) == [
        "encoding: '' is not a file name or a glob",
        "'base64' is not a known encoding",
    ]


def parse_recipe_advice(message):
    source = {"kind": "qa", "path": "in"} | yaml.safe_load(re.search("`(encoding: .*?)`", message)[1])
    return load_recipe({"output": "out", "curate": {"sources": {"faq": source}}}).curate.sources["faq"].encoding


def parse_init_advice(message):
    return parse_encoding_arguments(shlex.split(re.search("`--encoding (.*?)`", message)[1]))


@pytest.mark.parametrize("parse_advice", [parse_recipe_advice, parse_init_advice])
@pytest.mark.parametrize(
    "read_text", [lambda *arguments: read_document(*arguments)[1], lambda *arguments: read_first_lines(*arguments)[0]]
)
def test_advice_decodes_the_file_and_leaves_the_others_alone(tmp_path, parse_advice, read_text):
    paths = [tmp_path / "it's [old].txt", tmp_path / "new/it's [old].txt"]
    paths[1].parent.mkdir()
    for path, codec_name in zip(paths, ["cp1251", "utf-8"], strict=True):
        path.write_text("отпуск", codec_name)
    with pytest.raises(UserError, match="is not utf-8 text") as error:
        read_text(str(paths[0]), "utf-8")
    encoding = parse_advice(str(error.value))
    assert [read_text(str(path), encoding) for path in paths] == ["отпуск", "отпуск"]
