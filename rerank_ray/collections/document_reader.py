"""Splitting of text, Markdown and HTML files into passages that start with their document's title."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import pyarrow as pa

from rerank_ray.errors import UserError
from rerank_ray.formats.file_discovery import get_extension
from rerank_ray.formats.line_reader import UNDECODABLE_PATTERN, open_bytes, open_text
from rerank_ray.formats.text_encoding import Encoding, get_codec_name, is_text_codec, make_encoding_error
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.storage.model_source import ModelSource
from rerank_ray.text.character_ranges import HANGUL, KANA_AND_HAN

if TYPE_CHECKING:
    from markdown_it.token import Token

FILES_PER_TASK = 2000
MAX_TITLE_CHARACTERS = 200
MAX_DOCUMENT_CHARACTERS = 50_000_000
_BATCH_ROWS = 50_000
# Assumed if there is no tokenizer.
_CHARACTERS_PER_TOKEN = 3
_SINGLE_TOKEN_CHARACTER = re.compile(f"[{KANA_AND_HAN}{HANGUL}]")

_PLAIN_TEXT_EXTENSIONS = ("txt", "rst")
_MARKDOWN_EXTENSIONS = ("md", "markdown", "mdx")
_HTML_EXTENSIONS = ("html", "htm")

_HTML_TAGS = (
    "a|b|i|u|p|br|hr|em|strong|code|pre|kbd|su[bp]|img|div|span|h[1-6]|[uo]l|li|t[rdh]|table"
    "|thead|tbody|details|summary"
)
_NON_TAG_BRACKET_PATTERN = re.compile(rf"<(?!/?({_HTML_TAGS})[\s/>]|!--)", re.I)
_FRONT_MATTER_PATTERN = re.compile(r"\A---\n(\w[^\n]*:.*?)\n---\n", re.S)
_META_SEARCH_BYTES = 16_384
# The HTML standard reads these charsets as others, and pages rely on it.
_CODEC_BY_CHARSET = {"iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "utf-16": "utf-8"}
_PASSAGE_SCHEMA = pa.schema({"id": TEXT, "text": TEXT})


def is_document_file(path: str) -> bool:
    return get_extension(path) in (*_PLAIN_TEXT_EXTENSIONS, *_MARKDOWN_EXTENSIONS, *_HTML_EXTENSIONS)


def is_repository_metadata_file(path: str) -> bool:
    """Return whether `path` is a README or the like, which does not make a directory of tables a document corpus."""
    return bool(re.search(r"(^|/)(readme|licen[cs]e|notice|citation|changelog)[^/]*$", path, re.I))


def get_document_id(passage_id: str) -> str:
    return passage_id.rpartition("#")[0]


@dataclasses.dataclass(frozen=True)
class DocumentBatch:
    """The files that one task reads. A passage's id is its file's relative path, `#` and its 1-based number."""

    directory: str
    relative_paths: list[str]
    encoding: Encoding
    tokenizer: ModelSource | None
    max_passage_tokens: int

    def read_passages(self) -> Iterator[pa.Table]:
        """Yield tables with the columns `id` and `text`. A file without any text gives one row of nulls."""
        split_text = self._make_split_function()
        rows: list[dict[str, str]] = []
        for relative_path in self.relative_paths:
            title, text = read_document(f"{self.directory}/{relative_path}", self.encoding)
            chunks = split_text(text)
            if not chunks:
                rows.append({})
            for passage_number, chunk in enumerate(chunks, 1):
                rows.append({"id": f"{relative_path}#{passage_number}", "text": _prepend_title(title, chunk)})
            if len(rows) > _BATCH_ROWS or relative_path == self.relative_paths[-1]:
                yield pa.Table.from_pylist(rows, _PASSAGE_SCHEMA)
                rows = []

    def _make_split_function(self) -> Callable[[str], list[str]]:
        from semantic_text_splitter import TextSplitter

        if not self.tokenizer:
            return lambda text: TextSplitter(_estimate_character_count(text, self.max_passage_tokens)).chunks(text)

        from rerank_ray.model.tokenization import copy_backend_tokenizer, load_tokenizer

        backend = copy_backend_tokenizer(load_tokenizer(**self.tokenizer.get_loading_options()))
        return TextSplitter.from_huggingface_tokenizer(backend, self.max_passage_tokens).chunks


def _estimate_character_count(text: str, token_count: int) -> int:
    """Return how many characters of `text` make `token_count` tokens."""
    _, single_token_count = _SINGLE_TOKEN_CHARACTER.subn("", text)
    single_token_share = single_token_count / max(len(text), 1)
    return round(_CHARACTERS_PER_TOKEN * token_count / (1 + (_CHARACTERS_PER_TOKEN - 1) * single_token_share))


def _prepend_title(title: str, chunk: str) -> str:
    chunk = " ".join(chunk.split())
    return chunk if chunk.startswith(title) else f"{title}. {chunk}"


def read_document(url: str, encoding: Encoding) -> tuple[str, str]:
    """Return the title and the plain text of a file. The title defaults to the file name."""
    extension = get_extension(url)
    codec_name = get_codec_name(url, encoding, _read_meta_charset(url) if extension in _HTML_EXTENSIONS else None)
    with open_text(url, codec_name) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"{url} exceeds the limit of {MAX_DOCUMENT_CHARACTERS:,} characters per document")
    if UNDECODABLE_PATTERN.search(text) or "\0" in text[:4]:
        raise make_encoding_error(url, codec_name)

    title = ""
    if extension in _MARKDOWN_EXTENSIONS:
        title, text = _split_front_matter(text)
        text = _render_markdown(text)
    if extension not in _PLAIN_TEXT_EXTENSIONS and text.strip():
        html_title, text = _parse_html(text, url)
        title = title or html_title
    title = title.strip() or re.sub(r"[-_]+", " ", PurePosixPath(url).stem)
    return " ".join(title.split())[:MAX_TITLE_CHARACTERS], text


def _read_meta_charset(url: str) -> str | None:
    """Return the codec that an HTML file declares in a `<meta>` element, if any."""
    from lxml import etree

    with open_bytes(url) as file:
        head = file.read(_META_SEARCH_BYTES)
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"  # a byte order mark takes precedence
    # Left to decode the page itself, the parser would assume Latin-1 for all text before the declaration.
    tree = etree.fromstring(head, etree.HTMLParser(encoding="iso-8859-1"))
    for meta in [] if tree is None else tree.iter("meta"):
        content_type = meta.get("content", "") if "http-equiv" in meta.attrib else ""
        charset = meta.get("charset") or content_type.lower().partition("charset=")[2]
        if is_text_codec(charset):
            return _CODEC_BY_CHARSET.get(codecs.lookup(charset).name, charset)
    return None


def _split_front_matter(markdown: str) -> tuple[str, str]:
    """Return the title in the YAML front matter ("" if there is none), and the text after the front matter."""
    front_matter = _FRONT_MATTER_PATTERN.match(markdown)
    if not front_matter:
        return "", markdown
    title_match = re.search(r"^title: *(.*)", front_matter[1], re.M)
    title = title_match[1].strip("'\"") if title_match else ""
    return title, markdown[front_matter.end() :]


def _render_markdown(markdown: str) -> str:
    """Return HTML. Text that only resembles a tag, such as `List<String>` or an unclosed `<style>`, is escaped."""
    from markdown_it import MarkdownIt

    def render_raw_html(_renderer: object, tokens: Sequence[Token], token_index: int, *_: object) -> str:
        html = re.sub(r"(?is)\A\s*<(script|style)\b.*</\1>", "", tokens[token_index].content)
        return _NON_TAG_BRACKET_PATTERN.sub("&lt;", html)

    parser = MarkdownIt().enable("table")
    for rule in ("html_inline", "html_block"):
        parser.add_render_rule(rule, render_raw_html)
    return parser.render(markdown)


def _parse_html(html: str, url: str) -> tuple[str, str]:
    """Return the title and the visible text."""
    from inscriptis.html_engine import Inscriptis
    from lxml import etree
    from lxml.html import HTMLParser, document_fromstring

    try:
        tree = document_fromstring(html.encode(), HTMLParser(encoding="utf-8", huge_tree=True))
    except etree.ParserError:  # the document contains only comments
        return "", ""
    title = tree.xpath("string(//head/title)").strip() or tree.xpath("string(//h1)")
    etree.strip_elements(tree, "nav", "head", "script", "style", "template", with_tail=False)
    try:
        return title, Inscriptis(tree).get_text()
    except RecursionError:
        raise UserError(f"{url}: its HTML elements are nested too deeply") from None
