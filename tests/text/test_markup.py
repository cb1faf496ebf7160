"""HTML is removed, and markup that a text mentions is kept."""

import pytest

from rerank_ray.text.normalization import normalize_texts

TEXT_BY_HTML = {
    "<p>one <b><u>two</u></b></p><p>three</p>": "one two three",
    '<div class="a">\n  <p>\n    See <a href="/b">this page</a>.\n  </p>\n</div>': "See this page.",
    "<h2>Title</h2>Body": "Title Body",
    "<h2>Title</h2>\nBody": "Title Body",
    "<b>Заявление подают через портал</b>": "Заявление подают через портал",
    "<b>Note:</b> one<br>two": "Note: one two",
    "Press <b>Save</b>.<br />\nWait.": "Press Save. Wait.",
    "Steps:<ul><li>one</li><li>two</li></ul>": "Steps: one two",
    "a<br>b &amp; c&nbsp;d": "a b & c d",
    "<script>x()</script>text": "text",
    "<p>请<b>提交</b>申请</p>": "请提交申请",
    "第一行。<br>第二行": "第一行。 第二行",
    "it&#39;s &quot;new&quot;": 'it\'s "new"',
    "Terms &amp; Conditions": "Terms & Conditions",
    "<p>&nbsp;</p>": "",
    "<p>Use <code>&lt;b&gt;text&lt;/b&gt;</code> or &amp;amp;</p>": "Use <b>text</b> or &amp;",
}
AMBIGUOUS_TEXTS = [
    "Wrap it like this: <b>text</b> or <strong>text</strong>.",
    'Use <a href="https://example.com">label</a> in the page.',
    'Put <script src="app.js"></script> before </body>.',
    '<script src="app.js"></script>',
    "Write &lt; instead of < and &amp; instead of &.",
    "Write &lt;b&gt; to show the tag.",
    "Use &nbsp; between the words.",
    "</div>",
    "<b>your text</b>",
    "<ul> and </ul>",
    "<table> starts a table and </table> ends it.",
    "<p>Hello</p> makes a paragraph.",
    "For example: <p>one<br>two</p>",
    "What is the difference between <b> and <strong></strong>?",
    "Use `<br>` for that.",
    'The tag "<br>" breaks a line.',
    "```html\n<p>one<br>two</p>\n```",
    "Open https://x.org/?a=1&copy=2&reg;x",
    "Оберните слово в <i>теги</i>, а список в <ul><li>пункт</li></ul>.",
    "使用<br>标签换行，用&nbsp;表示空格",
]


def normalize_text(text, **options):
    """Return the normalized text, whether markup was removed, and whether ambiguous markup was kept."""
    texts, statistics = normalize_texts([text], **options)
    return texts[0].as_py(), statistics.has_removed_markup[0], statistics.has_kept_markup[0]


@pytest.mark.parametrize("strip_ambiguous_markup", [False, True])
@pytest.mark.parametrize(("text", "expected"), TEXT_BY_HTML.items())
def test_html_is_stripped(text, expected, strip_ambiguous_markup):
    assert normalize_text(text, strip_ambiguous_markup=strip_ambiguous_markup) == (expected, True, False)


@pytest.mark.parametrize("text", AMBIGUOUS_TEXTS)
def test_ambiguous_markup_is_stripped_only_on_request(text):
    assert normalize_text(text) == (text.replace("\n", " "), False, True)
    assert normalize_text(text, strip_ambiguous_markup=True)[1:] == (True, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("<p>Use `<br>` here</p>", "Use `<br>` here"), ("<p>Use <code><br></code> here</p>", "Use <br> here")],
)
def test_code_spans_within_html_are_kept(text, expected):
    assert normalize_text(text)[0] == expected


@pytest.mark.parametrize("strip_ambiguous_markup", [False, True])
@pytest.mark.parametrize("text", ["if a <b and c> d", "List<String> x", "what does <br> do?", "/?a=1&copy=2", "R&D"])
def test_text_that_resembles_markup_is_unchanged(text, strip_ambiguous_markup):
    assert normalize_text(text, strip_ambiguous_markup=strip_ambiguous_markup) == (text, False, False)


def test_html_is_kept_without_strip_markup():
    assert normalize_text("<p>a</p>", strip_markup=False) == ("<p>a</p>", False, False)
