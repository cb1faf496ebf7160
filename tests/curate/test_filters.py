"""Which rows the rule presets and the evaluation overlap check drop."""

import contextlib
import io
from types import SimpleNamespace

import pytest

from tests.curate.helpers import PASSAGE, QUERY, write_pair_source
from tests.support.data import run_curate, write_jsonl

VALID_ROWS = [
    ("отпуск", PASSAGE, 1),
    ("ошибка 809", "Переключите клиент в режим TCP", 1),
    ("Cisco AnyConnect вход", "Open https://vpn.example.com и войдите", 1),
    ("2024", "год, когда открыли новый офис", 1),
    (QUERY + " в Москве и области", "обратитесь в отдел кадров по месту работы", 1),
    (QUERY + " если он работает удалённо из другой страны", "обратитесь в отдел кадров по месту работы", 1),
]
INVALID_ROWS = [
    ("", PASSAGE, 1),
    (None, PASSAGE, 1),
    ("???", PASSAGE, 0),
    ("in English", "all of it", 1),
    ("вопрос", "ответ", None),
]
PAIR_BY_STRICT_REASON = {
    "language": ("Cisco AnyConnect вход", PASSAGE),
    "too_short": ("отпуск", PASSAGE),
    "too_long": ("слово " * 100, "слово " * 501),
    "length_ratio": ("где отпуск", PASSAGE * 2),
    "url": (QUERY, "подробности читайте на www.пример.рф"),
    "digits_only": ("1234 567 890", PASSAGE),
    "long_word": (QUERY, "а" * 31),
}


@pytest.fixture(scope="module")
def default_run(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("default_rules")
    chinese_rows = [("如何请假", "员工应当提前两周在人事门户网站提交休假申请" * 3, 1)]
    sources = {
        "ru": write_pair_source(directory / "ru.jsonl", VALID_ROWS + INVALID_ROWS),
        "zh": write_pair_source(directory / "zh.jsonl", chinese_rows, language="zh"),
    }
    summary, kept_rows, _ = run_curate(directory, sources, language="ru")
    return SimpleNamespace(summary=summary, kept_rows=kept_rows)


def test_default_rules_keep_valid_rows(default_run):
    kept_queries = [row["query"] for row in default_run.kept_rows if row["source"] == "ru"]
    assert sorted(kept_queries) == sorted(query for query, _, _ in VALID_ROWS)


def test_default_rules_drop_invalid_rows(default_run):
    assert default_run.summary["dropped"] == {"empty": 2, "no_text": 1, "language": 1, "unknown_label": 1}


@pytest.fixture(scope="module")
def strict_run(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("strict_rules")
    filtered_rows = [(query, passage, 1) for query, passage in PAIR_BY_STRICT_REASON.values()]
    duplicate_rows = [
        (QUERY + " впервые", PASSAGE, 1),
        (QUERY.upper() + " ВПЕРВЫЕ", PASSAGE, 1),
        (QUERY[:50] + " иное", PASSAGE, 0),
    ]
    short_rows = [("больничный", "к врачу", 1)]
    sources = {
        "preset": write_pair_source(directory / "preset.jsonl", filtered_rows + duplicate_rows),
        "overridden": write_pair_source(directory / "overridden.jsonl", short_rows, steps={"min_passage": 5}),
    }
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        summary, _, rejected_rows = run_curate(directory, sources, language="ru", rules="strict")
    return SimpleNamespace(summary=summary, rejected_rows=rejected_rows, stdout=stdout.getvalue())


def test_strict_rules_apply_every_step(strict_run):
    expected_reasons = [*PAIR_BY_STRICT_REASON, "exact_duplicate", "prefix_duplicate"]
    assert strict_run.summary["dropped"] == dict.fromkeys(expected_reasons, 1)


def test_rejected_rows_record_their_reason_and_line(strict_run):
    actual = {row["reason"]: row["line"] for row in strict_run.rejected_rows if row["reason"] in PAIR_BY_STRICT_REASON}
    assert actual == {reason: line for line, reason in enumerate(PAIR_BY_STRICT_REASON, start=1)}


def test_source_steps_override_the_preset(strict_run):
    assert strict_run.summary["sources"]["overridden"]["kept"] == 1


def test_dropping_most_of_a_source_prints_a_warning(strict_run):
    assert "preset lost 90% of its rows" in strict_run.stdout


def test_rows_that_match_an_evaluation_query_are_dropped(cluster, tmp_path):
    evaluation_path = write_jsonl(tmp_path / "evaluation.jsonl", [{"question": QUERY, "context": PASSAGE}])
    rows = [
        (QUERY.upper() + "?", "раз", 1),
        (QUERY + " же", "два", 0),
        ("три", QUERY, 1),
        ("другой вопрос", PASSAGE, 1),
    ]
    sources = {"a": write_pair_source(tmp_path / "a.jsonl", rows)}
    summary, kept_rows, _ = run_curate(tmp_path, sources, evaluate={"sets": {"held_out": evaluation_path}})
    assert summary["dropped"] == {"evaluation_overlap": 3}
    assert [row["query"] for row in kept_rows] == ["другой вопрос"]


@pytest.fixture(scope="module")
def public_dataset_summary(cluster, tmp_path_factory, dataset_directory):
    sources = {
        "xquad-ru": {"kind": "qa", "path": str(dataset_directory / "xquad/xquad.ru.json.gz"), "language": "ru"},
        "xquad-zh": {"kind": "qa", "path": str(dataset_directory / "xquad/xquad.zh.json"), "language": "zh"},
        "czy-wiesz": {
            "kind": "pairs",
            "path": str(dataset_directory / "czy-wiesz-pl"),
            "columns": {"query": 1, "passage": 2, "label": 3},
        },
    }
    summary, _, _ = run_curate(tmp_path_factory.mktemp("public_datasets"), sources, language="pl")
    return summary


def test_every_file_of_a_source_directory_is_read(public_dataset_summary):
    assert public_dataset_summary["sources"]["czy-wiesz"]["read"] == 3647 + 507


def test_default_rules_keep_98_percent_of_public_datasets(public_dataset_summary):
    assert all(source["kept"] > 0.98 * source["read"] for source in public_dataset_summary["sources"].values())
