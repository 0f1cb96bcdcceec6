"""Says what a change did to speed: in one line, as Markdown, and for a terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from kernelopt.engine.core.comparison import BaseComparison, Cause, ComparisonVerdict, LineTime
from kernelopt.engine.report.figures import format_bytes, format_ms
from kernelopt.engine.report.text import escape, fence, sanitize, shorten

BAR_WIDTH = 24
MAX_LABEL_LENGTH = 48
MAX_TEXT_LENGTH = 400
MIN_MARKED_CHANGE = 0.02  # of the call, for a line of the chart to be colored
MIN_MEMORY_CHANGE = 0.01
MIN_BYTES = 1 << 20  # of peak memory, for it to be worth a sentence
MIN_FACTOR = 1.995  # from here on, a change reads better as a factor than as a percentage

_VERDICTS: tuple[ComparisonVerdict, ...] = get_args(ComparisonVerdict)

Comparisons = Mapping[str, BaseComparison]  # by target


def render_headline(comparisons: Comparisons) -> str:
    """Return the verdict, or "" if nothing was compared. It quotes no repository text."""
    counts = Counter(each.verdict for each in comparisons.values())
    if not counts.keys() - {"undecided", "new"}:
        return ""
    first, *others = (verdict for verdict in _VERDICTS if counts[verdict])
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (first, *others))
    if first in ("slower", "faster"):
        ratios = [each.ratio or 1.0 for each in comparisons.values() if each.verdict == first]
        change = format_change(max(ratios) if first == "slower" else min(ratios))
        lead = f"{'Up to ' * (len(ratios) > 1)}{change} than the base"
    elif first == "undecided":
        lead = "No change in speed was shown"
    else:
        lead = "The same kernels as the base" if are_equal(comparisons) else "As fast as the base"
    if any(each.exceeds_limit for each in comparisons.values()):
        lead += ", which is over max-slowdown"
    return f"{lead} ({tally})" if others else lead


def are_equal(comparisons: Comparisons) -> bool:
    return all(each.has_equal_kernels for each in comparisons.values())


def format_change(ratio: float) -> str:
    """Return a ratio of times as `12% slower`, or from twice on as `2.3x faster`."""
    factor, word = (ratio, "slower") if ratio > 1 else (1 / ratio, "faster")
    if factor >= MIN_FACTOR:
        return f"{factor:.1f}x {word}"
    change = abs(ratio - 1)
    return f"{change:.{0 if change >= 0.0995 else 1}%} {word}"


def describe_cause(cause: Cause) -> str:
    """Return a cause as a plain sentence, without its place."""
    text = cause.detail[:1].upper() + cause.detail[1:]
    if cause.ms is None or cause.share is None:
        return f"{text}."
    return f"{text}: {_format_difference(cause.ms)}, {cause.share:.0%} of the difference."


def render_sections(comparisons: Comparisons) -> Iterator[str]:
    """Yield the Markdown for each target, the slowest first."""
    ranked = sorted(
        comparisons.items(), key=lambda it: (_VERDICTS.index(it[1].verdict), -(it[1].ratio or 0))
    )
    for name, comparison in ranked:
        lead = f"**{_quote(name)}** {_describe(comparison, _quote(comparison.reason))}"
        causes = "\n".join(map(_render_cause, comparison.causes))
        chart = _render_chart(comparison)
        yield "\n\n".join(filter(None, [lead, causes, chart]))


def describe_for_terminal(comparison: BaseComparison) -> list[str]:
    lead = f"against the base: it {_describe(comparison, comparison.reason)}"
    return [
        *lead.splitlines(),
        *(f"  {it.source}: {describe_cause(it)}" for it in comparison.causes),
    ]


def _describe(comparison: BaseComparison, reason: str) -> str:
    """Return the rest of a sentence that starts with the target's name."""
    ratio, low, high = comparison.ratio, comparison.ratio_low, comparison.ratio_high
    verdict = comparison.verdict
    if not (ratio and low and high):
        return f"is {verdict}: {reason.removesuffix('.')}.{_describe_memory(comparison)}"
    state = format_change(ratio) if verdict in ("slower", "faster") else verdict
    times = f"{format_ms(comparison.base_ms)} → {format_ms(comparison.head_ms)}"
    interval = f"{low - 1:+.1%} to {high - 1:+.1%}"
    if max(ratio, 1 / ratio) >= MIN_FACTOR:
        interval = "{:.2f}x to {:.2f}x".format(*((low, high) if ratio > 1 else (1 / high, 1 / low)))
    why = f" {reason[:1].upper()}{reason[1:]}." if verdict == "undecided" else ""
    memory = _describe_memory(comparison)
    return f"is {state}: a call takes {times} (99% interval: {interval}).{why}{memory}"


def _describe_memory(comparison: BaseComparison) -> str:
    old, new = comparison.base_peak_bytes, comparison.head_peak_bytes
    if old is None or new is None or comparison.has_equal_kernels or max(old, new) < MIN_BYTES:
        return ""
    if format_bytes(old) == format_bytes(new) or abs(new - old) <= MIN_MEMORY_CHANGE * old:
        return f" Its peak memory stays at {format_bytes(new)}."
    return f" Its peak memory goes from {format_bytes(old)} to {format_bytes(new)}."


def _render_cause(cause: Cause) -> str:
    function = cause.function and f" in {_quote(cause.function)}"
    return f"- **{_quote(cause.source)}**{function}. {_quote(describe_cause(cause))}"


def _render_chart(comparison: BaseComparison) -> str:
    """Return two bars for each line. As a diff, what got slower is red, and faster is green."""
    base_ms, head_ms, lines = comparison.base_ms, comparison.head_ms, comparison.lines
    if not (lines and base_ms and head_ms):
        return ""
    rows = [(_label(line), line.base_ms, line.head_ms) for line in lines]
    idle = (
        max(0.0, base_ms - sum(line.base_ms for line in lines)),
        max(0.0, head_ms - sum(line.head_ms for line in lines)),
    )
    least_ms = MIN_MARKED_CHANGE * base_ms
    rows += [("the GPU waits for the host", *idle)] * (max(idle) >= least_ms)
    longest = max(max(times) for _, *times in rows)
    width = max(len(label) for label, *_ in rows)

    def draw(mark: str, label: str, when: str, cell: str, ms: float) -> str:
        bar = cell * round(BAR_WIDTH * ms / longest)
        return (
            f"{mark} {label:<{width}}  {when} {format_ms(ms) if ms else 'none':>9} {bar}".rstrip()
        )

    drawn = ["  Where the time goes"]
    for label, old, new in rows:
        mark = " " if abs(new - old) < least_ms else "-" if new > old else "+"
        drawn += [draw(" ", label, "base", "░", old), draw(mark, "", "head", "█", new)]
    return fence("\n".join(drawn), "diff")


def _label(line: LineTime) -> str:
    label = " ".join(sanitize(f"{line.source} {line.function}").split())
    return shorten(label, MAX_LABEL_LENGTH) or "all other lines"


def _format_difference(ms: float) -> str:
    return f"{'-' if ms < 0 else '+'}{format_ms(abs(ms))}"


def _quote(text: str) -> str:
    return escape(shorten(text, MAX_TEXT_LENGTH))
