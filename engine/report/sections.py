"""Each section of the Markdown report describes one target, and is empty if it has no facts."""

import itertools
import re
from collections.abc import Sequence

from kernelopt.engine.core.types import RegionSummary, TargetResult
from kernelopt.engine.report.advice import advise
from kernelopt.engine.report.figures import format_bytes, format_interval, format_ms
from kernelopt.engine.report.summary import (
    OUTCOMES,
    RENEWALS,
    TRY_REWRITES,
    describe_agents,
    describe_renewals,
    describe_step,
    pluralize,
    suggest_compete,
    suggest_compiling,
)
from kernelopt.engine.report.text import escape, fence, sanitize, shorten

MAX_ROWS = 40
_MAX_CELL = 400
_MAX_REASON = 3000
_MAX_CHARTED_CASES = 6
_COMPILERS_NAME = re.compile(r"^triton_\w{3}_fused_+(\w+)_\d+$")
_STATUS = {
    "passed": "✅ passed",
    "failed": "❌ failed",
    "inconclusive": "❔ inconclusive",
    "not-run": "not run",
}


def render_table(header: Sequence[str], rows: Sequence[Sequence[object]], title: str = "") -> str:
    """Return a Markdown table. Every cell is escaped here, so that no caller can forget to."""
    if not rows:
        return ""
    cells = [[escape(shorten(str(cell), _MAX_CELL)) for cell in row] for row in rows[:MAX_ROWS]]
    if rows[MAX_ROWS:]:
        cells.append([f"and {len(rows) - MAX_ROWS} more", *[""] * (len(header) - 1)])
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))
    return f"**{title}**\n\n{table}" if title else table


def fold(summary: str, body: str) -> str:
    return body and f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def render_prose(text: str) -> str:
    """Return the first line as a paragraph, and the rest, such as a traceback, as a code block."""
    first, _, rest = shorten(text.strip(), _MAX_REASON).partition("\n")
    return escape(first) + (f"\n\n{fence(sanitize(rest))}" if rest else "")


def render_heading(target: TargetResult) -> str:
    heading = f"### {escape(shorten(target.name, _MAX_CELL))}: {OUTCOMES[target.outcome]}"
    return f"{heading}\n\n{render_prose(target.reason)}".rstrip()


def _render_times(target: TargetResult) -> str:
    is_model = target.kind == "model"
    shipped = "With replacements" if is_model else "Edited"
    after = shipped if target.outcome == "improved" else "Candidate (not shipped)"
    speedup = "Speedup" if is_model else "Kernel speedup"
    rows = []
    for case in target.cases:
        times = format_ms(case.baseline_ms), format_ms(case.optimized_ms)
        gain = f"{case.speedup:.2f}x", format_interval(case), f"{case.noise:.1%}"
        rows.append((case.case, *times, *gain))
    header = ("Case", _name_baseline(target), after, speedup, "99% interval", "Noise")
    return render_table(header, rows)


def _render_command(target: TargetResult) -> str:
    return render_prose(describe_step(target) or suggest_compiling(target))


def _render_advice(target: TargetResult) -> str:
    return "\n\n".join(f"**Advice:** {text}" for text in advise(target))


def _render_chart(target: TargetResult) -> str:
    """Return a bar chart. Cases go by number, since Mermaid has no safe way to quote a name."""
    cases = target.cases[:_MAX_CHARTED_CASES]
    if target.outcome != "improved" or not cases:
        return ""
    prefixes = [f"case {row + 1}, " for row in range(len(cases))] if cases[1:] else [""]
    labels = [f'"{prefix}{when}"' for prefix in prefixes for when in ("before", "after")]
    bars = [time for case in cases for time in (case.baseline_ms, case.optimized_ms)]
    chart = f"""\
---
config:
  xyChart: {{height: {70 + 35 * len(bars)}}}
  themeVariables: {{xyChart: {{plotColorPalette: "#2da44e"}}}}
---
xychart-beta horizontal
  x-axis [{", ".join(labels)}]
  y-axis "ms per call" 0 --> {max(bars) * 1.05:.5f}
  bar [{", ".join(f"{time:.5f}" for time in bars)}]"""
    return fence(chart, "mermaid")


def _render_peak_memory(target: TargetResult) -> str:
    rows: list[tuple[str, ...]] = []
    for case in target.cases:
        if case.eager_ms or case.baseline_peak_bytes is not None:
            peaks = case.baseline_peak_bytes, case.optimized_peak_bytes, case.eager_peak_bytes
            rows.append((case.case, *map(format_bytes, peaks), format_ms(case.eager_ms)))
    header: tuple[str, ...] = ("Case", "torch.compile", "Candidate", "Eager", "Eager's time")
    if target.kind != "model":
        header, rows = ("Case", "Baseline", "Candidate"), [row[:3] for row in rows]
    return render_table(header, rows, "Peak memory of a call, beyond weights and inputs")


def _render_accuracy(target: TargetResult) -> str:
    rows = [
        (each.output, f"{each.baseline_error:.2e}", f"{each.optimized_error:.2e}")
        for each in target.accuracy
    ]
    header = ("Output", _name_baseline(target), "Candidate")
    return render_table(header, rows, "Error against float64 (relative rms)")


def _render_gates(target: TargetResult) -> str:
    rows = [(gate.name, _STATUS[gate.status], gate.reason) for gate in target.gates]
    return render_table(("Gate", "Result", "Evidence"), rows)


def _render_replacements(target: TargetResult) -> str:
    is_model, rows = target.kind == "model", []
    for each in target.replacements:
        span = "{:,} to {:,}".format(*each.rows) if each.rows else "as recorded"
        what = each.file, _name_operations(each.kernels), each.description, each.proposer
        rows.append((_join_lines(each.sources), *what, each.occurrences if is_model else span))
    kernels, last = ("Replaces", "Calls") if is_model else ("Kernel", "Rows")
    header = ("Your code", "File", kernels, "What and why", "Found by", last)
    first = 0 if any(each.sources for each in target.replacements) else 1
    return render_table(header[first:], [row[first:] for row in rows], "What changed")


def _join_lines(sources: Sequence[str]) -> str:
    """Return text such as "net.py:12, 14; layers.py:3"."""
    files = itertools.groupby((each.rpartition(":") for each in sources), lambda parts: parts[0])
    return "; ".join(f"{file}:{', '.join(it[2] for it in parts)}" for file, parts in files)


def _render_renewals(target: TargetResult) -> str:
    rows = [(it.name, RENEWALS[it.method], it.reason) for it in target.renewals if it.reason]
    table = render_table(("Earlier replacement", "Was", "Why it was not rebuilt"), rows)
    return f"{describe_renewals(target)}\n\n{table}".strip()


def _render_rewrites(target: TargetResult) -> str:
    rows = [
        (", ".join(each.sources), each.description, each.rule, each.occurrences)
        for each in target.matches
        if each.outcome == "rewritten"
    ]
    return render_table(("Source", "The change", "Rule", "Calls"), rows, "Graph rewrites")


def _render_matches(target: TargetResult) -> str:
    left = [each for each in target.matches if each.outcome != "rewritten"]
    rows = [
        (", ".join(each.sources), each.description, each.rule, format_ms(each.saving_ms))
        for each in left
    ]
    header = ("Source", "What could change", "Rule", "Might save")
    table = render_table(header, rows, "Rules that matched, and were not applied")
    is_untried = any(each.outcome == "not-tried" for each in left)
    return f"{table}\n\n{TRY_REWRITES}" if is_untried else table


def _render_dropped(target: TargetResult) -> str:
    rows = [(each.description, each.verdict.name, each.verdict.reason) for each in target.dropped]
    return render_table(("Replacement for", "Gate", "Why"), rows, "Dropped from the set")


def _render_agents(target: TargetResult) -> str:
    if not target.agents:
        return ""
    found = any(each.proposer == "agents" for each in target.replacements)
    origin = " A language model wrote their code and its description, and no figure." * found
    return f"**Agents:** {render_prose(describe_agents(target.agents))}{origin}"


def _render_scratch(target: TargetResult) -> str:
    peak = max((each.scratch_bytes for each in target.replacements), default=0)
    size = f"{peak / 2**20:,.1f} MiB" if peak >= 2**20 else f"{peak:,} bytes"
    return f"**Scratch memory:** up to {size}, only while a replacement runs." if peak else ""


def _render_replaced_calls(target: TargetResult) -> str:
    rows = []
    for each in target.replacements:
        if each.library_call:
            call = each.library_call + (", by exact algebra" if each.by_algebra else "")
            errors = [f"{error:.2e}" for error in each.errors or ()] or ["the same bits"] * 2
            rows.append((call, each.occurrences, *errors))
    header = ("Call", "Count", "Its error", "The replacement's")
    return render_table(header, rows, "Library calls replaced (relative rms against float64)")


def _render_library_calls(target: TargetResult) -> str:
    rows = [(call.name, call.count, format_ms(call.time_ms)) for call in target.library_calls]
    are_kept = not any(each.library_call for each in target.replacements)
    title = "Library calls kept" if are_kept else "The baseline's library calls"
    return render_table(("Call", "Count", "Time"), rows, title)


def _render_inputs(target: TargetResult) -> str:
    return target.inputs and f"**Inputs:** {render_prose(target.inputs)}"


def _render_regions(target: TargetResult) -> str:
    rows = [
        (_name_region(r), r.occurrences, format_ms(r.time_ms), format_ms(r.limit_ms), r.trials)
        for r in target.regions
    ]
    table = render_table(("Where", "Calls", "Time", "Roofline", "Trials"), rows)
    if target.kind != "model":
        return fold(pluralize(len(rows), "recorded shape"), table)
    when = ", with lines as before the patch" * bool(target.replacements)
    return fold(f"{pluralize(len(rows), 'region')} of the compiler's kernels{when}", table)


def _render_rejected(target: TargetResult) -> str:
    rows = [
        (each.description, each.verdict.name, each.verdict.rule or "", each.verdict.reason)
        for each in target.rejected
    ]
    table = render_table(("Candidate", "Gate", "Rule", "Why"), rows)
    return fold(pluralize(len(rows), "rejected candidate"), table)


def _name_region(region: RegionSummary) -> str:
    operations = _name_operations(region.kernels)
    return f"{_join_lines(region.sources)} ({operations})" if region.sources else operations


def _name_operations(kernels: Sequence[str]) -> str:
    """Return what the compiler's kernels compute, such as "add_relu". Other names stay."""
    return ", ".join(_COMPILERS_NAME.sub(r"\1", kernel) for kernel in kernels)


def _name_baseline(target: TargetResult) -> str:
    return "torch.compile" if target.kind == "model" else "Baseline"


# The sections under a target's heading, in order. A long report loses the last group first.
RESULTS = (
    _render_renewals,
    _render_times,
    _render_command,
    _render_rewrites,
    _render_advice,
    _render_matches,
)
EVIDENCE = (
    _render_chart,
    _render_peak_memory,
    _render_accuracy,
    _render_gates,
    _render_replacements,
    _render_dropped,
    _render_agents,
    _render_scratch,
    _render_replaced_calls,
    _render_library_calls,
    suggest_compete,
    _render_inputs,
)
DETAILS = (_render_regions, _render_rejected)
