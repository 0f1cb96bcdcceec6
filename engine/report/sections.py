"""The parts of the Markdown report that describe one target. Each is empty if it has no facts."""

from collections.abc import Sequence

from kernelopt.engine.core.types import TargetResult
from kernelopt.engine.report.advice import advice
from kernelopt.engine.report.figures import interval, memory, milliseconds, ratio
from kernelopt.engine.report.summary import OUTCOMES, agents_account, pluralize
from kernelopt.engine.report.text import escape, fence, sanitize, shorten

MAX_ROWS = 40
_MAX_CELL = 400
_MAX_REASON = 3000
_MAX_CHARTED_CASES = 6
_STATUS = {
    "passed": "✅ passed",
    "failed": "❌ failed",
    "inconclusive": "❔ inconclusive",
    "not-run": "not run",
}


def render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Every cell is escaped here, so that no caller can forget to."""
    if not rows:
        return ""
    cells = [[escape(shorten(cell, _MAX_CELL)) for cell in row] for row in rows[:MAX_ROWS]]
    if rows[MAX_ROWS:]:
        cells.append([f"and {len(rows) - MAX_ROWS} more", *[""] * (len(header) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


def folded(summary: str, body: str) -> str:
    return body and f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def render_prose(text: str) -> str:
    """The first line as a sentence. Further lines, such as a traceback, keep their layout."""
    first, _, rest = shorten(text.strip(), _MAX_REASON).partition("\n")
    return escape(first) + (f"\n\n{fence(sanitize(rest))}" if rest else "")


def opening(target: TargetResult) -> str:
    heading = f"### {escape(shorten(target.name, _MAX_CELL))}: {OUTCOMES[target.outcome]}"
    return f"{heading}\n\n{render_prose(target.reason)}".rstrip()


def times(target: TargetResult) -> str:
    is_model = target.kind == "model"
    shipped = "With replacements" if is_model else "Edited"
    after = shipped if target.outcome == "improved" else "Candidate (not shipped)"
    speedup = "Speedup" if is_model else "Kernel speedup"
    return render_table(
        ("Case", _baseline(target), after, speedup, "99% interval", "Noise"),
        [
            (
                case.case,
                milliseconds(case.baseline_ms),
                milliseconds(case.optimized_ms),
                ratio(case.speedup),
                interval(case),
                f"{case.noise:.1%}",
            )
            for case in target.cases
        ],
    )


def tips(target: TargetResult) -> str:
    return "\n\n".join(f"**Advice:** {text}" for text in advice(target))


def costs(target: TargetResult) -> str:
    rows = [
        (
            case.case,
            *map(memory, (case.baseline_peak_bytes, case.optimized_peak_bytes)),
            *(memory(case.eager_peak_bytes), milliseconds(case.eager_ms)),
        )
        for case in target.cases
        if case.eager_ms or case.baseline_peak_bytes is not None
    ]
    header = ("Case", "torch.compile", "Candidate", "Eager", "Eager's time")
    return _titled("Peak memory of a call, beyond weights and inputs", render_table(header, rows))


def dropped(target: TargetResult) -> str:
    rows = [(each.description, each.verdict.name, each.verdict.reason) for each in target.dropped]
    return _titled("Dropped from the set", render_table(("Replacement for", "Gate", "Why"), rows))


def picture(target: TargetResult) -> str:
    """Cases go by their row number, since Mermaid has no safe way to quote a name."""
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


def accuracy(target: TargetResult) -> str:
    errors = render_table(
        ("Output", _baseline(target), "Candidate"),
        [
            (each.output, f"{each.baseline_error:.2e}", f"{each.optimized_error:.2e}")
            for each in target.accuracy
        ],
    )
    return _titled("Error against float64 (relative rms)", errors)


def gates(target: TargetResult) -> str:
    rows = [(gate.name, _STATUS[gate.status], gate.reason) for gate in target.gates]
    return render_table(("Gate", "Result", "Evidence"), rows)


def replacements(target: TargetResult) -> str:
    kernels = "Stands in for" if target.kind == "model" else "Kernel"
    changes = render_table(
        ("File", kernels, "What and why", "Found by", "Calls"),
        [
            (
                each.file,
                ", ".join(each.kernels),
                each.description,
                each.proposer,
                str(each.occurrences),
            )
            for each in target.replacements
        ],
    )
    return _titled("What changed", changes)


def agents(target: TargetResult) -> str:
    if not target.agents:
        return ""
    found = any(each.proposer == "agents" for each in target.replacements)
    origin = " A language model wrote their code and its description, and no figure." * found
    return f"**Agents:** {render_prose(agents_account(target.agents))}{origin}"


def library_calls(target: TargetResult) -> str:
    rows = [
        (call.name, str(call.count), milliseconds(call.time_ms)) for call in target.library_calls
    ]
    are_kept = not any(each.library_call for each in target.replacements)
    title = "Library calls kept" if are_kept else "The baseline's library calls"
    return _titled(title, render_table(("Call", "Count", "Time"), rows))


def library_calls_replaced(target: TargetResult) -> str:
    rows = [
        (
            each.library_call + (", by exact algebra" if each.by_algebra else ""),
            str(each.occurrences),
            *([f"{error:.2e}" for error in each.errors] if each.errors else ["the same bits"] * 2),
        )
        for each in target.replacements
        if each.library_call
    ]
    header = ("Call", "Count", "Its error", "The replacement's")
    return _titled(
        "Library calls replaced (relative rms against float64)", render_table(header, rows)
    )


def scratch(target: TargetResult) -> str:
    most = max((each.scratch_bytes for each in target.replacements), default=0)
    size = f"{most / 2**20:,.1f} MiB" if most >= 2**20 else f"{most:,} bytes"
    return f"**Scratch memory:** up to {size}, only while a replacement runs." if most else ""


def inputs(target: TargetResult) -> str:
    return target.inputs and f"**Inputs:** {render_prose(target.inputs)}"


def regions(target: TargetResult) -> str:
    profile = render_table(
        ("Kernels", "Calls", "Time", "At the card's bandwidth", "Trials"),
        [
            (
                ", ".join(region.kernels),
                str(region.occurrences),
                milliseconds(region.time_ms),
                milliseconds(region.limit_ms),
                str(region.trials),
            )
            for region in target.regions
        ],
    )
    if target.kind != "model":
        return folded(pluralize(len(target.regions), "recorded shape"), profile)
    return folded(f"{pluralize(len(target.regions), 'region')} of the compiler's kernels", profile)


def rejected(target: TargetResult) -> str:
    rows = [
        (each.description, each.verdict.name, each.verdict.rule or "", each.verdict.reason)
        for each in target.rejected
    ]
    summary = pluralize(len(rows), "rejected candidate")
    return folded(summary, render_table(("Candidate", "Gate", "Rule", "Why"), rows))


def _baseline(target: TargetResult) -> str:
    return "torch.compile" if target.kind == "model" else "As it stood"


def _titled(title: str, body: str) -> str:
    return body and f"**{title}**\n\n{body}"
