"""Formats a model's reply as HTML, without losing anything that it wrote.

CommonMark is for authors who escape their symbols. Models do not: they write `2*3*4`, `__init__.py` and `\\(x^2\\)` in
running text. So a symbol is markup here only where it can hardly be anything else, and is shown everywhere else.
"""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from markdown_it import MarkdownIt, rules_block
from markdown_it.common.utils import escapeHtml
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis, strikethrough
from markdown_it.token import Token

_InlineRule = Callable[[StateInline, bool], bool]

_UNUSED_RULES = (
    "image",  # Loading its address could carry the chat away. It becomes a link.
    "reference",  # It would swallow a footnote such as `[1]: https://example.com`.
    "entity",  # It would turn `&lt;` into `<`.
    "autolink",  # It would take the brackets from `<std::string>`.
    "lheading",  # It would take a line of `=` or `-` for an underline.
    "newline",  # It would drop a line's indentation. The style sheet keeps the breaks.
)
_OPENING_MARKS = "([\"'`$\u00a1\u00ab\u00bf\u2018\u201c\u201e"
_CLOSING_MARKS = ")]\"'`$%.:!?\u00bb\u2019\u201c\u201d\u2026"
_JOINING_MARKS = "-/,;~\u2013\u2014"
_DISPLAYED_MATH = {"$$": "$$", "\\[": "\\]"}
# The bound keeps the search linear in a row that opens many formulas and closes none.
_MATH = r"\\\(.{0,200}?\\\)|\$[^\s$][^$]*(?<=\S)\$(?!\d)"
_CELL = re.compile(r"((?:\\\||[^|])*)\|")
_CELL_WITH_CODE = re.compile(rf"((?:`[^`]*`|{_MATH}|\\\||[^|])*)\|")


def render(text: str) -> str:
    """Turns a reply into HTML. Any HTML in the reply stays text."""
    tokens = _MARKDOWN.parse(text)
    # The parser drops whatever is nested deeper than its limit.
    if any(token.level >= _MARKDOWN.options["maxNesting"] - 1 for token in tokens):
        return f"<p>{escapeHtml(text)}</p>"
    return str(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def _around_words(rule: _InlineRule, marker: str) -> _InlineRule:
    """Narrows a rule for emphasis to markers that stand around whole words."""

    def narrowed(state: StateInline, silent: bool) -> bool:
        start = state.pos
        count_before = len(state.delimiters)
        if state.src[start] != marker or not rule(state, silent):
            return False
        before = state.src[start - 1] if start else " "
        after = state.src[state.pos : state.pos + 1] or " "
        is_double = state.pos - start > 1
        for delimiter in state.delimiters[count_before:]:
            delimiter.open = _is_word_edge(before, after, _OPENING_MARKS, is_double)
            # A glob such as `docs/**` closes nothing.
            delimiter.close = _is_word_edge(after, before, _CLOSING_MARKS, is_double) and before != "/"
        return True

    return narrowed


def _is_word_edge(outside: str, inside: str, marks: str, is_double: bool) -> bool:
    """Judges a marker by its two neighbours. `marks` is the punctuation that this end of a phrase may have."""
    if inside.isspace():
        return False
    # Chinese and Japanese have no spaces, and Korean joins particles to words. A single `*` there is often a product.
    if is_double and unicodedata.east_asian_width(outside) in "WF":
        return True
    if is_double and outside in ":<>" and inside.isalnum():
        return True
    if outside.isspace():
        return is_double or inside.isalnum() or inside in marks or not inside.isascii()
    if outside in marks or outside in _JOINING_MARKS or (not outside.isascii() and not outside.isalnum()):
        return inside.isalnum() or (outside != inside and (inside in marks or not inside.isascii() or is_double))
    return False


def _backslash(state: StateInline, silent: bool) -> bool:
    """Keeps the symbol after a backslash from being markup, and shows both."""
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if len(pair) < 2 or pair[0] != "\\" or pair[1] not in string.punctuation:
        return False
    if not silent:
        state.pending += pair
    state.pos += 2
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].strip()


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Takes a quotation only if it has a space after its marker, which `>>> 1 + 1` and `>= 5` do not."""
    return _line(state, start)[:2] in (">", "> ") and rules_block.blockquote(state, start, end, silent)


def _displayed_math(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Shows a formula of several lines as code, since its lines may begin as lists and quotations do."""
    closer = _DISPLAYED_MATH.get(_line(state, start))
    if closer is None:
        return False
    if silent:
        return True
    stop = start + 1
    while stop < end and not state.isEmpty(stop) and state.sCount[stop] >= state.blkIndent:
        stop += 1
        if closer in _line(state, stop - 1):
            break
    state.push("code_block", "code", 0).content = state.getLines(start, stop, state.sCount[start], True)
    state.line = stop
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Fills a table's cells anew, since the parser drops what a row has beyond the header's columns."""
    count_before = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[count_before:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
    for number, tokens in rows.items():
        for token, cell in zip(tokens, _cells(_line(state, number), len(tokens)), strict=False):
            # In a formula, `\|` is a norm's bar and not an escaped `|`.
            token.content = cell.strip() if re.search(_MATH, cell) else cell.strip().replace("\\|", "|")
    return True


def _cells(row: str, columns: int) -> list[str]:
    """Splits a row into no more cells than there are columns."""
    row = row.removeprefix("|")
    if not row.endswith("|") or row.endswith("\\|"):
        row += " |"
    cells = _CELL.findall(row)
    if len(cells) > columns:
        cells = _CELL_WITH_CODE.findall(row)
    return [*cells[: columns - 1], "|".join(cells[columns - 1 :])]


def _restore_pointers(state: StateCore) -> None:
    """Undoes italics around what reads as code, such as the middle of `int *p = (int*) q`."""
    for block in state.tokens:
        children = block.children or []
        signs_of_code = 0
        open_parentheses = 0
        # Each opening has its index, and both counts as they were there.
        openings: list[tuple[int, tuple[int, int]]] = []
        for index, token in enumerate(children):
            if token.type == "text":
                signs_of_code += sum(map(token.content.count, "=;{}"))
                open_parentheses += token.content.count("(") - token.content.count(")")
            elif token.type == "em_open":
                openings.append((index, (signs_of_code, open_parentheses)))
            elif token.type == "em_close":
                start, counts = openings.pop()
                if counts != (signs_of_code, open_parentheses):
                    asterisk = Token("text", "", 0, content="*")
                    children[start] = asterisk
                    children[index] = asterisk


def _set_attributes(state: StateCore) -> None:
    for token in state.tokens:
        if token.type == "list_item_open" and token.info:
            token.attrSet("value", token.info)  # Otherwise the browser counts on from the list's first number.
        elif token.type == "bullet_list_open":
            token.attrSet("data-marker", token.markup)  # The `+` and `-` of a diff must still differ.
        elif token.type == "paragraph_open" or token.type == "paragraph_close":
            token.hidden = False  # A list's text needs a paragraph too, to keep its line breaks.
        elif style := token.attrs.pop("style", None):  # The content policy blocks inline styles.
            token.attrSet("data-align", str(style).removeprefix("text-align:"))


def _render_code(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    label = escapeHtml(tokens[index].info.strip())
    code = escapeHtml(tokens[index].content.removesuffix("\n"))
    caption = f'<figcaption><small>{label}</small><button type="button" class="copy">Copy</button></figcaption>'
    return f"<figure>{caption}<pre><code>{code}</code></pre></figure>\n"


def _render_link(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    opening = f'<a{renderer.renderAttrs(tokens[index])} target="_blank">'
    has_no_text = tokens[index + 1].type == "link_close"
    return opening + (escapeHtml(str(tokens[index].attrs["href"])) if has_no_text else "")


class _Markdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default")
        self.disable(_UNUSED_RULES)
        # Underscores are never markup.
        self.inline.ruler.at("emphasis", _around_words(emphasis.tokenize, "*"))
        self.inline.ruler.at("strikethrough", _around_words(strikethrough.tokenize, "~"))
        self.inline.ruler.at("escape", _backslash)
        # `alt` names the blocks that a rule may end without an empty line.
        self.block.ruler.at("table", _table, {"alt": ["paragraph"]})
        self.block.ruler.at("blockquote", _quote, {"alt": ["paragraph", "blockquote", "list"]})
        self.block.ruler.after("fence", "math", _displayed_math, {"alt": ["paragraph", "blockquote", "list"]})
        self.core.ruler.push("pointers", _restore_pointers)
        self.core.ruler.push("attributes", _set_attributes)
        self.add_render_rule("fence", _render_code)
        self.add_render_rule("code_block", _render_code)
        self.add_render_rule("link_open", _render_link)

    def validateLink(self, url: str) -> bool:
        """Takes only a whole address for a link, so that `handlers[name](event)` stays as it is."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


_MARKDOWN = _Markdown()
