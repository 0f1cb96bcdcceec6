"""This module orders the parts of the Markdown report, and drops some when it is too long."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from kernelopt.engine.core.types import Environment, Result, TargetResult
from kernelopt.engine.report import comparison, review, sections, summary
from kernelopt.engine.report.summary import OUTCOMES
from kernelopt.engine.report.text import escape, fence, sanitize, shorten

_CUT = "Parts of this report were left out for length. The run directory has the whole result."
_DIFF_CUT = "The patch is too long to show here. It is `patch.diff` in the run directory."
_SEPARATOR = "\n\n"


class _Rank(IntEnum):
    """A part's rank decides what survives in a long report. The lowest gets room first."""

    VERDICT = 0
    RUN = 1
    WIN = 2
    PATCH = 3
    HEADING = 4
    EVIDENCE = 5
    DETAIL = 6


@dataclass(frozen=True, eq=False)
class _Part:
    rank: _Rank
    text: str
    heading: "_Part | None" = None  # without which it would be misread
    fallback: str = ""  # what is said in its place when it does not fit


def render(result: Result, *, patch_diff: str | None = None, limit: int = 60_000) -> str:
    """Return the report in at most `limit` bytes. Only whole parts are cut, so it stays valid."""
    parts = [part for part in _build_parts(result, patch_diff) if part.text]
    texts = [part.text for part in parts]
    if sum(map(_count_bytes, texts)) > limit:
        texts = _fit(parts, limit)
    return _SEPARATOR.join(texts) + "\n" if texts else ""


def render_comparisons(comparisons: comparison.Comparisons, limit: int) -> str:
    """Return the comparisons alone, in at most `limit` bytes. Equal kernels need no text."""
    if comparison.are_equal(comparisons):
        return ""
    texts = [*comparison.render_sections(comparisons)]
    if sum(map(_count_bytes, texts)) > limit:
        texts = _fit([_Part(_Rank.WIN, text) for text in texts], limit)
    return _SEPARATOR.join(texts)


def _fit(parts: list[_Part], room: int) -> list[str]:
    kept: dict[_Part, str] = {}
    verdict, *others = parts
    notice = _Part(_Rank.VERDICT, f"*{_CUT}*")
    for part in sorted([verdict, notice, *others], key=lambda part: part.rank):
        text = part.text if _count_bytes(part.text) <= room else part.fallback
        if text and _count_bytes(text) <= room and (part.heading is None or part.heading in kept):
            kept[part] = text
            room -= _count_bytes(text)
    return [kept[part] for part in (*parts, notice) if part in kept]


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace")) + len(_SEPARATOR)


def _build_parts(result: Result, patch_diff: str | None) -> Iterator[_Part]:
    targets = sorted(result.targets, key=lambda target: list(OUTCOMES).index(target.outcome))
    yield _Part(_Rank.VERDICT, f"**{summary.render_headline(result)}**")
    for text in comparison.render_sections(result.comparisons):
        yield _Part(_Rank.WIN, text)
    targets = [target for target in targets if target.stop_cause != "search-off"]
    for text in summary.describe_scope(result, with_fallback=True):
        yield _Part(_Rank.RUN, text)
    for note in result.notes[: sections.MAX_ROWS]:
        yield _Part(_Rank.RUN, sections.render_prose(note))
    for section in (review.render_files, review.render_safety, review.render_undo):
        yield _Part(_Rank.WIN, section(result))
    if len(targets) > 1:
        yield _Part(_Rank.WIN, _render_overview(targets))
    retired = [(each.name or each.file, each.target, each.reason) for each in result.retired]
    yield _Part(_Rank.WIN, sections.render_table(("Retired", "From", "Why"), retired))
    for target in targets:
        yield from _build_target_parts(target)
    if patch_diff:
        patch = sections.fold("The patch, for <code>git apply</code>", fence(patch_diff, "diff"))
        yield _Part(_Rank.PATCH, patch, fallback=_DIFF_CUT)
    yield _Part(_Rank.RUN, _render_run(result))


def _render_overview(targets: list[TargetResult]) -> str:
    rows = [(t.name, OUTCOMES[t.outcome], summary.format_speedups([t])) for t in targets]
    are_models = all(target.kind == "model" for target in targets)
    return sections.render_table(("Model" if are_models else "Target", "Outcome", "Speedup"), rows)


def _build_target_parts(target: TargetResult) -> Iterator[_Part]:
    rank = _Rank.WIN if target.outcome == "improved" else _Rank.HEADING
    yield (heading := _Part(rank, sections.render_heading(target)))
    yield from (_Part(rank, section(target), heading) for section in sections.RESULTS)
    yield from (_Part(_Rank.EVIDENCE, section(target), heading) for section in sections.EVIDENCE)
    yield from (_Part(_Rank.DETAIL, section(target), heading) for section in sections.DETAILS)


def _render_run(result: Result) -> str:
    facts = []
    if result.environment:
        trials = summary.pluralize(sum(target.trials for target in result.targets), "trial")
        facts.append(f"- **Machine:** {_describe_machine(result.environment)}")
        facts.append(f"- **Cost:** {result.engine_s:.0f} s on that machine, {trials}")
    if result.head_sha:
        facts.append(f"- **Commit:** {escape(result.head_sha[:64])}")
    blocks = ["\n".join(facts)] if facts else []
    if result.reproduce:
        blocks += ["To reproduce:", fence(sanitize(result.reproduce), "sh")]
    return _SEPARATOR.join(["### This run", *blocks]) if blocks else ""


def _describe_machine(environment: Environment) -> str:
    facts = [environment.gpu or "no GPU (kernels ran in the Triton interpreter)"]
    if environment.capability:
        facts.append(f"sm_{environment.capability}")
    if environment.bandwidth_gbs:
        facts.append(f"{environment.bandwidth_gbs:.0f} GB/s measured")
    versions = f"torch {environment.torch}, triton {environment.triton}"
    return escape(shorten(f"{', '.join(facts)}; {versions}, Python {environment.python}", 400))
