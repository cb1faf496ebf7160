"""Tell HTML from text that mentions tags and entities, and convert HTML to text.

A tag that a text mentions stands in its sentence like a word. HTML encloses the text, or occurs where a word cannot.
"Press <b>Save</b> now" and "Write <b>text</b> there" have the same form, so such markup is ambiguous.
"""

import html
import re

from rerank_ray.text.languages import SCRIPT_RANGES

_BLOCK_NAMES = "blockquote|body|br|div|h[1-6]|head|hr|html|img|li|ol|p|pre|table|tbody|td|th|thead|tr|ul"
_INLINE_NAMES = "a|b|code|em|font|i|s|small|span|strong|sub|sup|u"
_ATTRIBUTES = r"""(?:\s+[\w:-]+\s*=\s*(?:"[^"<>]*"|'[^'<>]*'|[^\s"'<>]+))*\s*/?>"""
_ENTITY_NAME = "(?:[a-zA-Z][a-zA-Z0-9]{1,30}|#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6});"
# In a script without spaces every word touches its neighbours, so adjacency to its characters is no evidence.
_UNSPACED_RANGES = "".join(f"{chr(first)}-{chr(last)}" for first, last in SCRIPT_RANGES["han"] + SCRIPT_RANGES["thai"])
_WORD_CHARACTER = rf"[^\W{_UNSPACED_RANGES}]"

# "a <b and c> d" and "what does <br> do?" have no tags; a closing tag or a <br> adjacent to a word indicates them.
_TAG_INDICATOR = re.compile(rf"</(?:{_BLOCK_NAMES}|{_INLINE_NAMES}|script|style)\s*>|\S<br\s*/?>|<br\s*/?>\w", re.I)
_HIDDEN_CONTENT = re.compile(r"<(script|style)\b[^<>]*>[^<]*</\1\s*>|<!--[^<>]*-->", re.I)
_BLOCK_TAG = re.compile(rf"</?(?:{_BLOCK_NAMES}){_ATTRIBUTES}", re.I)
_INLINE_TAG = re.compile(rf"</?(?:{_INLINE_NAMES}){_ATTRIBUTES}", re.I)
_ENTITY = re.compile(f"&{_ENTITY_NAME}")
# Markdown code, or a single unescaped tag in a <code> element.
_CODE_SPAN = re.compile(r"(`[^`]+`|(?<=<code>)<[^<>]+>(?=</code>))")

# A text that starts with a tag, unless it only lists two tags, as "<ul> and </ul>" does.
_LEADING_TAG = re.compile(r"<[a-z!][^<>]*>(?! [^\s<>]+ </)", re.I)
_BLOCK_END = re.compile(rf"</(?:{_BLOCK_NAMES})\s*>(?:$| ?<|\w| (?-i:[A-ZА-Я]))|</(?:script|style)>\w", re.I)
# A shorter content is usually the placeholder of an example, as in "<b>your text</b>".
_ENCLOSING_INLINE_ELEMENT = re.compile(rf"<({_INLINE_NAMES}){_ATTRIBUTES}(?:(?!</\1>).){{20,}}</\1>", re.I)
_TAG_AS_SEPARATOR = re.compile(
    rf"(?:(?<={_WORD_CHARACTER})|(?<=[.!?:;。！？]))<(?:{_BLOCK_NAMES}){_ATTRIBUTES}|(?:<br\s*/?>){{1,4}}{_WORD_CHARACTER}",
    re.I,
)
# "it&#39;s" or "Terms &amp; Conditions". "&lt;b&gt;" is also how a text shows the escaping of a tag.
_ENTITY_AS_CHARACTER = re.compile(
    rf"(?<={_WORD_CHARACTER})&(?![lg]t;){_ENTITY_NAME}|&(?![lg]t;){_ENTITY_NAME}{_WORD_CHARACTER}|&amp; [A-ZА-Я]"
)
_UNESCAPED_CHARACTER = re.compile(f"<|&(?!{_ENTITY_NAME})")


def strip_all_markup(text: str) -> str:
    """Remove tags and decode entities, even if they are ambiguous. `text` must have collapsed whitespace."""
    return _decode_entities(_remove_tags(text) if _TAG_INDICATOR.search(text) else text)


def strip_unambiguous_markup(text: str) -> str:
    """Like `strip_all_markup`, but only if `text` is HTML, and only outside its code spans."""
    parts = _CODE_SPAN.split(text)  # the code spans have odd indices
    if not _is_html("`".join(parts[::2])):
        return text
    parts[::2] = [_decode_entities(_remove_tags(part)) for part in parts[::2]]
    return "".join(parts)


def _is_html(text: str) -> bool:
    if _LEADING_TAG.match(text):
        return bool(
            _BLOCK_END.search(text) or _TAG_AS_SEPARATOR.search(text) or _ENCLOSING_INLINE_ELEMENT.fullmatch(text)
        )
    # Only the first block tag counts, because the later ones may be inside an example that it opens.
    if first_tag := _BLOCK_TAG.search(text):
        return bool(_TAG_AS_SEPARATOR.match(text, first_tag.start()))
    return bool(_ENTITY_AS_CHARACTER.search(text)) and not _UNESCAPED_CHARACTER.search(text)


def _remove_tags(text: str) -> str:
    text = _HIDDEN_CONTENT.sub(" ", text)
    text = _BLOCK_TAG.sub(" ", text)
    return _INLINE_TAG.sub("", text)


def _decode_entities(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
