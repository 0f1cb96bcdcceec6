from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from kernelopt.engine import report
from kernelopt.engine.core.matches import PROPOSER
from kernelopt.engine.core.types import (
    GATES,
    Accuracy,
    CaseTiming,
    Environment,
    LibraryCall,
    RegionSummary,
    Rejection,
    Replacement,
    Result,
    Rewrite,
    StepTiming,
    TargetResult,
    Verdict,
)
from kernelopt.engine.report import review

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = "@team <img src=x> [a](http://x) #1 | ``` </details>\n::error::x\r```\n##[error]\x1b[2J"


def target(outcome="improved", text="pool"):
    return TargetResult(
        name=f"{text}.py",
        path=f"{text}.py",
        kind="model",
        outcome=outcome,
        reason=f"{text} reason",
        library_calls=(LibraryCall(f"{text} convolution", 2, 0.5),),
        regions=(RegionSummary("r1", (f"{text} kernel",), 1, 3.0, 0.9, 12),),
        replacements=(Replacement("r1", (text,), f"{text}_k.py", text, f"{text} why", 1, 3, 1),),
        gates=tuple(Verdict(name, "passed", f"{text} {name} evidence") for name in GATES),
        cases=(CaseTiming(f"{text} case", 3.0, 1.2, 2.5, 2.45, 2.56, 0.004),),
        accuracy=(Accuracy(f"{text} output", 1.5e-7, 1.25e-7),),
        rejected=(Rejection(f"{text} loser", Verdict("correctness", "failed", text, text)),),
        inputs=f"{text} inputs",
        trials=12,
    )


def result(*targets, text="note"):
    machine = Environment("2.11.0", "3.6.0", "3.12.3", f"H100 {text}", 90, 3000.0)
    return Result(targets, machine, "a" * 40, notes=(text,), reproduce=f"run {text}", engine_s=42)


def tokens(markdown):
    return [
        inner for token in MARKDOWN.parse(markdown) for inner in (token, *(token.children or ()))
    ]


@pytest.mark.parametrize("proposers", [["schedule"], [PROPOSER], [PROPOSER, "schedule"]])
def test_a_reviewer_is_told_of_the_kinds_of_replacement_that_the_patch_has(proposers):
    [kernel] = target().replacements
    replacements = tuple(replace(kernel, proposer=name) for name in proposers)
    rewrites = (Rewrite("causal-attention", "net.py:10"),) * (PROPOSER in proposers)
    text = report.render(result(replace(target(), replacements=replacements, rewrites=rewrites)))
    assert (review.SAFE_KERNELS in text) == ("schedule" in proposers)
    assert (review.SAFE_REWRITES in text) == (PROPOSER in proposers)


def test_a_win_shows_all_its_evidence_in_order():
    text = report.render(result(target()))
    assert text.startswith("**2.50x faster than torch.compile: 1 model improved**\n")
    facts = [
        "only under torch.compile",
        "| pool case | 3.00 ms | 1.20 ms | 2.50x | 2.45x to 2.56x | 0.4% |",
        "```mermaid",
        "| pool output | 1.50e-07 | 1.25e-07 |",
        *(f"pool {name} evidence" for name in GATES),
        "pool why",
        "pool convolution",
        "pool inputs",
        "<summary>1 rejected candidate</summary>",
        "H100 note, sm_90, 3000 GB/s measured; torch 2.11.0, triton 3.6.0",
        "42 s",
        "run note",
    ]
    assert sorted(facts, key=text.index) == facts


def test_a_candidate_that_lost_is_not_shown_as_a_gain():
    text = report.render(result(target("kept")))
    assert "not shipped" in text
    assert "faster" not in text and "mermaid" not in text


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ((), "No models to optimize"),
        (("kept", "kept"), "No verified speedup: 2 models kept as is"),
        (("failed",), "Could not run 1 model"),
        (("kept", "failed"), "No verified speedup: 1 model could not run, 1 kept as is"),
        (("unmeasured",), "No speed was measured: 1 model not measured"),
        (("skipped",), "Nothing was run: 1 model skipped"),
        (("kept", "improved"), "2.50x faster than torch.compile: 1 model improved, 1 kept as is"),
    ],
)
def test_the_verdict(outcomes, expected):
    assert report.render_headline(result(*map(target, outcomes))) == expected


def test_the_verdict_on_a_commands_model_has_the_gain_of_a_whole_step_too():
    headline = report.render_headline(result(replace(target(), step=StepTiming(6.0, 5.0, 30))))
    assert "2.50x" in headline and "1.20x" in headline


def test_untrusted_text_adds_nothing_to_the_page():
    text = report.render(result(target(text=HOSTILE), target("failed", HOSTILE), text=HOSTILE))
    found = tokens(text)
    assert not {"link_open", "image", "html_inline"} & {token.type for token in found}
    assert all("team" not in token.content for token in found if token.type == "html_block")
    assert all("@team" not in token.content for token in found if token.type == "text")
    assert sum(token.type == "heading_open" for token in found) == 3


@pytest.mark.parametrize("form", [report.render, report.render_terminal])
def test_untrusted_text_gives_no_command_to_a_runner(form):
    text = form(result(target(text=HOSTILE), text=HOSTILE))
    assert not any(line.strip().startswith("::") for line in text.splitlines())
    assert "##[" not in text and "\x1b" not in text


def test_a_diff_is_shown_exactly_or_not_at_all():
    diff = "--- a/m.py\n+++ b/m.py\n@@ -1 +1,2 @@\n ```\n+import x\n"
    text = report.render(result(target()), patch_diff=diff)
    assert [token.content for token in tokens(text) if token.info == "diff"] == [diff]
    text = report.render(result(target()), patch_diff=diff * 5000)
    assert "import x" not in text and "patch.diff" in text and "pool loser" in text


@pytest.mark.parametrize("limit", [100, 1000, 5000, 60_000])
def test_a_long_report_is_cut_between_parts(limit):
    losers = [replace(target("kept", f"é{n}"), reason="why\n" * 5000) for n in range(100)]
    text = report.render(result(*losers, target()), limit=limit)
    assert len(text.encode()) <= limit
    assert text.startswith("**2.50x faster")
    assert text.count("<details>") == text.count("</details>") and text.count("```") % 2 == 0
    if limit >= 1000:
        assert "left out for length" in text and "2.45x to 2.56x" in text and "run note" in text


def test_the_terminal_form_is_short():
    lines = report.render_terminal(result(target())).splitlines()
    assert "  pool case: 3.00 ms -> 1.20 ms, 2.50x (99%: 2.45x to 2.56x)" in lines
    assert len(lines) <= 10


@pytest.mark.parametrize("rows, cell", [((1024, 16384), "1,024 to 16,384"), (None, "as recorded")])
def test_an_edit_shows_its_range_of_rows(rows, cell):
    edited = replace(target(), kind="triton")
    edited = replace(edited, replacements=(replace(edited.replacements[0], rows=rows),))
    assert f"| {cell} |" in report.render(result(edited))
