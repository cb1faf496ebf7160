import random

import pytest

from rerank_ray.distill.query_generation import choose_sentence, generate_keywords


@pytest.mark.parametrize(
    "document",
    [
        "Short. The night train leaves from the north platform at 9.30 sharp.",
        "员工应当提前两周在人事门户网站提交休假申请。",
    ],
)
def test_generated_query_is_a_proper_subsequence_of_the_document(document):
    query = generate_keywords(document, random.Random(0))
    assert 5 < len(query) < len(document)
    # `in` consumes the iterator, so the characters must occur in order.
    remaining_characters = iter(document)
    assert all(character in remaining_characters for character in query)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("Short. The night train leaves at 9.30 sharp.", "The night train leaves at 9.30 sharp."),
        ("通知。员工应当提前两周提交休假申请。", "员工应当提前两周提交休假申请"),
        ("The night train leaves at 9.30 sharp.", None),
        ("Too short. " + "very " * 50 + "long.", None),
    ],
)
def test_sentence_query_is_a_whole_sentence_of_a_longer_document(document, expected):
    assert choose_sentence(document, random.Random(0)) == expected
