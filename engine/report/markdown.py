"""The Markdown report: its parts in order, and which ones go when it is too long."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from kernelopt.engine.core.types import Environment, Result, TargetResult
from kernelopt.engine.report import sections
from kernelopt.engine.report.summary import (
    ONLY_UNDER_COMPILE,
    OUTCOMES,
    competing_hint,
    pluralize,
    render_headline,
    scope,
    speedup_range,
)
from kernelopt.engine.report.text import escape, fence, sanitize, shorten

_CUT = "Parts of this report were left out for length. The run directory has the whole result."
_DIFF_CUT = "The patch is too long to show here. It is `patch.diff` in the run directory."
_UNDO = (
    "Other shapes, GPUs or versions fall back to the compiler's kernels, as does "
    "`KERNELOPT_DISABLE=1`."
)
_SEPARATOR = "\n\n"


class _Rank(IntEnum):
    """Room goes to the lowest first."""

    VERDICT = 0
    RUN = 1
    WIN = 2
    PATCH = 3
    OPENING = 4
    EVIDENCE = 5
    DETAIL = 6


@dataclass(frozen=True, eq=False)
class _Part:
    rank: _Rank
    text: str
    under: "_Part | None" = None  # the heading without which it would be misread
    otherwise: str = ""  # what is said in its place when it does not fit


def render(result: Result, *, patch_diff: str | None = None, limit: int = 60_000) -> str:
    """At most `limit` bytes. Only whole parts are left out, so no table or fence is left open."""
    parts = [part for part in _parts(result, patch_diff) if part.text]
    texts = [part.text for part in parts]
    if sum(map(_size, texts)) > limit:
        texts = _fit(parts, limit)
    return _SEPARATOR.join(texts) + "\n" if texts else ""


def _fit(parts: list[_Part], room: int) -> list[str]:
    kept: dict[_Part, str] = {}
    verdict, *others = parts
    notice = _Part(_Rank.VERDICT, f"*{_CUT}*")
    for part in sorted([verdict, notice, *others], key=lambda part: part.rank):
        text = part.text if _size(part.text) <= room else part.otherwise
        if text and _size(text) <= room and (part.under is None or part.under in kept):
            kept[part] = text
            room -= _size(text)
    return [kept[part] for part in (*parts, notice) if part in kept]


def _size(text: str) -> int:
    return len(text.encode(errors="replace")) + len(_SEPARATOR)


def _parts(result: Result, patch_diff: str | None) -> Iterator[_Part]:
    targets = sorted(result.targets, key=lambda target: list(OUTCOMES).index(target.outcome))
    yield _Part(_Rank.VERDICT, f"**{render_headline(result)}**")
    for text in scope(result):
        yield _Part(_Rank.RUN, f"{text} {_UNDO}" if text == ONLY_UNDER_COMPILE else text)
    for note in result.notes[: sections.MAX_ROWS]:
        yield _Part(_Rank.RUN, sections.render_prose(note))
    if len(targets) > 1:
        yield _Part(_Rank.WIN, _overview(targets))
    retired = [(each.file, each.target, each.reason) for each in result.retired]
    yield _Part(_Rank.WIN, sections.render_table(("Retired", "From", "Why"), retired))
    for target in targets:
        yield from _target_parts(target)
    if patch_diff:
        patch = sections.folded("The patch, for <code>git apply</code>", fence(patch_diff, "diff"))
        yield _Part(_Rank.PATCH, patch, otherwise=_DIFF_CUT)
    yield _Part(_Rank.RUN, _about_the_run(result))


def _overview(targets: list[TargetResult]) -> str:
    rows = [
        (t.name, OUTCOMES[t.outcome], speedup_range(t.cases) if t.outcome == "improved" else "")
        for t in targets
    ]
    are_models = all(target.kind == "model" for target in targets)
    return sections.render_table(("Model" if are_models else "Target", "Outcome", "Speedup"), rows)


def _target_parts(target: TargetResult) -> Iterator[_Part]:
    won = target.outcome == "improved"
    opening = _Part(_Rank.WIN if won else _Rank.OPENING, sections.opening(target))
    yield opening
    yield _Part(opening.rank, sections.times(target), under=opening)
    yield _Part(opening.rank, sections.tips(target), under=opening)
    for evidence in (
        sections.picture,
        sections.costs,
        sections.accuracy,
        sections.gates,
        sections.replacements,
        sections.dropped,
        sections.agents,
        sections.scratch,
        sections.library_calls_replaced,
        sections.library_calls,
        competing_hint,
        sections.inputs,
    ):
        yield _Part(_Rank.EVIDENCE, evidence(target), under=opening)
    for detail in (sections.regions, sections.rejected):
        yield _Part(_Rank.DETAIL, detail(target), under=opening)


def _about_the_run(result: Result) -> str:
    facts = []
    if result.environment:
        trials = pluralize(sum(target.trials for target in result.targets), "trial")
        facts.append(f"- **Machine:** {escape(shorten(_machine(result.environment), 400))}")
        facts.append(f"- **Cost:** {result.engine_s:.0f} s on that machine, {trials}")
    if result.head_sha:
        facts.append(f"- **Commit:** {escape(result.head_sha[:64])}")
    blocks = ["\n".join(facts)] if facts else []
    if result.reproduce:
        blocks += ["To reproduce:", fence(sanitize(result.reproduce), "sh")]
    return _SEPARATOR.join(["### This run", *blocks]) if blocks else ""


def _machine(environment: Environment) -> str:
    facts = [environment.gpu or "no GPU (kernels ran in the Triton interpreter)"]
    if environment.capability:
        facts.append(f"sm_{environment.capability}")
    if environment.bandwidth_gbs:
        facts.append(f"{environment.bandwidth_gbs:.0f} GB/s measured")
    versions = f"torch {environment.torch}, triton {environment.triton}"
    return f"{', '.join(facts)}; {versions}, Python {environment.python}"
