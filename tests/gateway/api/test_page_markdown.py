"""The page's Markdown formats what is markup, and shows everything else that a model wrote."""

import random
import re
from collections import Counter
from html.parser import HTMLParser

import pytest
from markdown_it import rules_inline

from quantmesh_gateway.api.page import markdown
from quantmesh_gateway.api.page.markdown import render


class Shown(HTMLParser):
    """What a browser would make of a reply: its text, its elements, and the text in each kind of element."""

    def __init__(self, reply):
        super().__init__()
        self.text = ""
        self.elements = []
        self._open = []
        self.feed(render(reply))
        self.close()

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "text": "", **dict(attrs)})
        if tag != "hr":
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        self.text += data
        for element in self._open:
            element["text"] += data

    def values_of(self, tag, key="text"):
        return [element.get(key) for element in self.elements if element["tag"] == tag]


@pytest.mark.parametrize(
    "reply",
    [
        "2*3*4",
        "a*b*c and (a+b)*(c+d)*(e+f)",
        "x**2 + y**2 = 2**3**4",
        "\u957f*\u5bbd*\u9ad8",
        "def f(*args, **kwargs): return g(*args, **kwargs)",
        "Match *.py, **/node_modules/** and src/**/*.js or test_*",
        "int *p = (int*) q; and *r, or f(char*)",
        "/* one */ x = 1 /* two */",
        'COUNT(*) and COUNT(*), "*" or "*"',
        "The pattern .*foo.* matches",
        "__init__.py, __name__ == '__main__', _private_ and snake_case_name",
        r"\(x^2\) and \[ \{a\} \, b \\ c \]",
        r"$a^* + b^*$ and $x_{i} + y_{j}$",
        r"C:\Users\_me\*.txt, \\server\share and \d+\.\d+",
        "make all \\\n  install",
        "&lt; is &amp;lt; and &#65; is &copy;",
        "[1]: https://example.com/source",
        "handlers[name](event) and a[0](1)",
        "#include <std::vector> by <ann@example.com>",
        "<b>Hello</b><script>alert(1)</script><!-- gone -->",
        ">>> 1 + 1\n2",
        ">= 5",
        "a\n=\nb",
        "if x:\n    return 1",
        "a~~b~~c",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](//example.com) [d](/v1/models)",
        "> " * 120 + "deep",
    ],
)
def test_text_that_is_no_markup_is_shown_as_it_was_written(reply):
    shown = Shown(reply)
    assert shown.text.strip() == reply
    assert [element["tag"] for element in shown.elements] == ["p"]


@pytest.mark.parametrize(
    ("reply", "tag", "marked"),
    [
        ("It is **sunny**, and **warm**.", "strong", ["sunny", "warm"]),
        (
            "**Note:** see (**this**) and **`code`**: **.env**, **50%**",
            "strong",
            ["Note:", "this", "code", ".env", "50%"],
        ),
        ('**"Yes"**, **f(x)**, **C++** and **a**/**b**', "strong", ['"Yes"', "f(x)", "C++", "a", "b"]),
        ("**2*3*4** in **__init__.py**", "strong", ["2*3*4", "__init__.py"]),
        ("\u8fd9\u662f**\u91cd\u70b9\uff1a**\u5185\u5bb9", "strong", ["\u91cd\u70b9\uff1a"]),
        ('*Really*, *"yes"*. *It is so.* (*aside*)', "em", ["Really", '"yes"', "It is so.", "aside"]),
        ("***both*** and **bold *inner***", "em", ["both", "inner"]),
        ("Answer:**x = 5**, or **one**<br>**two**", "strong", ["x = 5", "one", "two"]),
        ("It is ~~wrong~~ right", "s", ["wrong"]),
        ("Use `a*b*c` or `\\n`", "code", ["a*b*c", "\\n"]),
        ("## Title", "h2", ["Title"]),
        ("> Said\n> twice", "p", ["Said\ntwice"]),
        ("See [the **docs**](https://example.com)", "a", ["the docs"]),
        ("![](https://example.com/a.png)", "a", ["https://example.com/a.png"]),
    ],
)
def test_markup_is_formatted(reply, tag, marked):
    assert Shown(reply).values_of(tag) == marked


def test_lists_keep_their_numbers_and_signs():
    assert Shown("3. a\n7. b\n7. c").values_of("li", "value") == ["3", "7", "7"]
    assert Shown("- old\n+ new").values_of("ul", "data-marker") == ["-", "+"]


@pytest.mark.parametrize("formula", ["$$\na\n- b\n> 0\n$$", "\\[\n* x \\\\\n# y\n\\]"])
def test_a_displayed_formula_keeps_its_lines(formula):
    shown = Shown(f"So:\n{formula}\nThat is **all**.")
    assert shown.values_of("code") == [formula]
    assert shown.values_of("strong") == ["all"]


def test_code_keeps_its_label_and_gets_a_copy_button():
    shown = Shown('```html title="<a>"\n<p>\n\t&amp;\n```\n\n    indented')
    assert shown.values_of("code") == ["<p>\n\t&amp;", "indented"]
    assert shown.values_of("small") == ['html title="<a>"', ""]
    assert shown.values_of("button") == ["Copy", "Copy"]


def test_a_table_is_aligned_without_inline_styles():
    shown = Shown("| a | b | c | d |\n|:--|:-:|--:|---|\n| 1 | 2 | 3 | 4 |")
    for cell in ("td", "th"):
        assert shown.values_of(cell, "data-align") == ["left", "center", "right", None]
    assert not any("style" in element for element in shown.elements)


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| 1 | 2 | 3 | 4 |", ["1", "2 | 3 | 4"]),
        ("1 | 2", ["1", "2"]),
        ("| 1 |", ["1", ""]),
        ("|| 2 |", ["", "2"]),
        ("| `a || b` | or |", ["a || b", "or"]),
        ("| $P(A|B)$ | given |", ["$P(A|B)$", "given"]),
        (r"| int \| str | $\|x\|$ |", ["int | str", r"$\|x\|$"]),
        ("|5$|10$|", ["5$", "10$"]),
    ],
)
def test_a_row_loses_no_cell(row, cells):
    assert Shown(f"| a | b |\n|---|---|\n{row}").values_of("td") == cells


def test_no_image_is_loaded_and_links_open_beside_the_chat():
    shown = Shown('![a](http://localhost:9/a) <img src=x> [b](https://example.com "x\\" onclick=\\"y")')
    assert [element["tag"] for element in shown.elements] == ["p", "a", "a"]
    assert shown.values_of("a", "target") == ["_blank", "_blank"]
    assert shown.values_of("a", "onclick") == [None, None]


def random_replies_that_lose_text():
    symbols = [*'*_\\`|[]()<>&;:#-+=~$!"', "**", "```", "$$", "\\[", "\\]", "> ", "- ", "\n|-|-|\n", "|\n|"]
    spaces = [" ", " ", "\n", "\n\n", "    "]
    generator = random.Random(1)
    for _ in range(1500):
        reply = "".join(generator.choices([*symbols, *spaces, *"abcdefgh"], k=30))
        reply = re.sub(r"\\+\|", "|", reply)  # In a table, this one backslash is markup.
        reply = re.sub("_( *_){2,}", "_", reply)  # These would draw a rule.
        written = Counter(re.findall(r"[a-h_\\\[\]()<&=]", reply))
        if written - Counter(Shown(reply).text):
            yield reply


def test_random_replies_lose_no_word_underscore_backslash_or_bracket():
    assert list(random_replies_that_lose_text()) == []


def test_random_replies_expose_a_renderer_that_drops_escaping_backslashes(monkeypatch):
    renderer = markdown._Markdown()
    renderer.inline.ruler.at("escape", rules_inline.escape)
    monkeypatch.setattr(markdown, "_MARKDOWN", renderer)
    assert any(random_replies_that_lose_text())
