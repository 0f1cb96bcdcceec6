import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kernelopt.engine.report.text import escape
from tests.support.properties import examples

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@examples(100)
@given(st.text(st.sampled_from("a1 \n_*`~[]()<>!&#;|\\-+=.:$@/"), max_size=12))
@example("1. item")
@example("&lt;b&gt; &#64;a")
def test_escaped_text_renders_as_itself(text):
    blocks = MARKDOWN.parse(escape(text))
    found = [token for block in blocks for token in (block, *(block.children or ()))]
    assert {token.type for token in found} <= {
        "paragraph_open",
        "inline",
        "text",
        "paragraph_close",
    }
    shown = "".join(token.content for token in found if token.type == "text")
    assert shown.replace("\u200b", "") == " ".join(text.split())


@pytest.mark.parametrize("trigger", ["@team", "#12", "GH-12", "https://x", "www.x", ":tada:", "::"])
def test_what_github_would_act_on_is_broken_up(trigger):
    assert trigger not in MARKDOWN.render(escape(f"see {trigger}"))


def test_ordinary_names_stay_as_they_are():
    assert escape("src/my_net.py:build (1.5x)") == "src/my_net.py:build (1.5x)"
