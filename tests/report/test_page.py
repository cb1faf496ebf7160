"""The report of a curate run whose texts, file name and source name need escaping."""

from pathlib import Path

import pytest
from lxml import html

import rerank_ray
from rerank_ray import UserError
from tests.support.data import write_pairs

MARKUP = "<script>alert(1)</script><img src=//example.com/x> Отпуск żółw 假期 {{ 7 * 7 }} $x^2$ and then some more text"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    rows = [("Где отпуск?", MARKUP, 1), ("Где отпуск?", f"{MARKUP}!", 1), ("q", "p", "<b>maybe</b>"), ("a b", "c d", 0)]
    source = {"kind": "pairs", "path": write_pairs(directory / "<i>.jsonl", rows), "steps": {"strip_markup": False}}
    return {"output": str(directory / "output"), "curate": {"sources": {"_中文": source}}}


@pytest.fixture(scope="module")
def report_path(cluster, recipe):
    rerank_ray.build(recipe)
    return Path(recipe["output"], "report.html")


@pytest.fixture(scope="module")
def page(report_path):
    return html.fromstring(report_path.read_text())


def test_page_has_no_injected_elements_or_external_resources(page):
    assert not page.xpath("//script | //img | //i | //link | //*[@src or @href]")


def test_markup_in_a_passage_is_shown_as_text(page):
    assert all(MARKUP in cell.text_content() for cell in page.xpath("//details[@open]//td")[:2])


def test_markup_in_a_label_is_shown_as_text(page):
    assert "<b>maybe</b>" in page.text_content()


def test_verdict_says_that_nothing_was_evaluated(page):
    assert "nothing was evaluated" in page.get_element_by_id("verdict").text_content()


def test_chart_shows_the_source_name_as_text(page):
    assert "_中文" in page.xpath("//svg")[0].text_content()


def test_up_to_date_report_is_not_rewritten(recipe, report_path):
    modification_time = report_path.stat().st_mtime_ns
    rerank_ray.build(recipe)
    assert report_path.stat().st_mtime_ns == modification_time


def test_user_file_at_the_report_path_raises_user_error(cluster, recipe, tmp_path):
    (tmp_path / "report.html").write_text("a user's file")
    with pytest.raises(UserError, match="was not written by rerank_ray"):
        rerank_ray.build(recipe, [f"output={tmp_path}"])
