"""The verdict in one line, and the short form for a terminal."""

from collections import Counter
from collections.abc import Iterable

from kernelopt.engine.core.types import AgentsAccount, CaseTiming, Outcome, Result, TargetResult
from kernelopt.engine.report.advice import advice
from kernelopt.engine.report.figures import interval, milliseconds, ratio
from kernelopt.engine.report.text import sanitize

WORTH_COMPETING = 1.5  # times the limit with library calls kept: few reach what is estimated
ONLY_UNDER_COMPILE = "Replacements act only under torch.compile; eager calls run as before."
ONLY_AS_RECORDED = (
    "A kernel speedup is that of the function that launches it, and not of the whole command. "
    "Other shapes, dtypes and GPUs run as before, and so does a kernel that is changed later."
)

# In the order in which they matter to a reader.
OUTCOMES: dict[Outcome, str] = {
    "improved": "improved",
    "failed": "could not run",
    "paused": "paused",
    "unmeasured": "not measured",
    "kept": "kept as is",
    "skipped": "skipped",
}
_VERDICTS: dict[Outcome, str] = {
    "failed": "Could not run",
    "paused": "Paused before a verdict",
    "unmeasured": "No speed was measured",
    "kept": "No verified speedup",
    "skipped": "Nothing was run",
}


def render_headline(result: Result) -> str:
    """It holds no text from the repository, so it is safe as a title, in Markdown and in a log."""
    edits = sum(each.kind != "model" for each in result.retired)
    counts = {"earlier replacement": len(result.retired) - edits, "stale edit": edits}
    retired = " and ".join(pluralize(count, noun) for noun, count in counts.items() if count)
    return _verdict(result) + f"; {retired} retired" * bool(retired)


def _verdict(result: Result) -> str:
    counts = Counter(target.outcome for target in result.targets)
    present = [outcome for outcome in OUTCOMES if counts[outcome]]
    nouns = {_noun(target) for target in result.targets}
    noun = nouns.pop() if len(nouns) == 1 else "target"
    if not present:
        return "No models to optimize"
    tally = ", ".join(
        f"{pluralize(counts[outcome], noun) if outcome == present[0] else counts[outcome]} "
        + OUTCOMES[outcome]
        for outcome in present
    )
    if result.improved:
        speedup = speedup_range(case for target in result.improved for case in target.cases)
        has_edits = any(target.kind != "model" for target in result.improved)
        return (
            f"{speedup} faster than {'before' if has_edits else 'torch.compile'}: {tally}".lstrip()
        )
    # "Could not run" is the verdict only when nothing else did.
    ran = [outcome for outcome in present if outcome not in ("failed", "skipped")]
    if not ran and present == ["failed"]:
        return f"Could not run {pluralize(counts['failed'], noun)}"
    return f"{_VERDICTS[(ran or present)[0]]}: {tally}"


def render_commit_message(result: Result) -> str:
    has_models = any(target.kind == "model" for target in result.improved)
    subject = "Add verified kernel replacements" if has_models else "Apply verified kernel edits"
    if result.retired and not result.improved:
        are_edits = all(each.kind != "model" for each in result.retired)
        subject = f"Retire stale kernel {'edits' if are_edits else 'replacements'}"
    return f"{subject}\n\n{render_headline(result)}."


def render_terminal(result: Result) -> str:
    lines = [render_headline(result)]
    for target in result.targets:
        lines += ["", *_terminal_target(target)]
    retired = [
        f"Retired {'' if each.kind == 'model' else 'from '}{each.file}: {each.reason}"
        for each in result.retired
    ]
    notes = [*retired, *result.notes, *scope(result)]
    if notes:
        lines += ["", *notes]
    return sanitize("\n".join(lines))


def scope(result: Result) -> list[str]:
    """Where the gains hold."""
    kinds = {target.kind for target in result.improved}
    return [ONLY_UNDER_COMPILE] * ("model" in kinds) + [ONLY_AS_RECORDED] * bool(kinds - {"model"})


def speedup_range(cases: Iterable[CaseTiming]) -> str:
    speedups = [case.speedup for case in cases]
    if not speedups:
        return ""
    lowest, highest = ratio(min(speedups)), ratio(max(speedups))
    return lowest if lowest == highest else f"{lowest} to {highest}"


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def agents_account(account: AgentsAccount) -> str:
    if not account.requests and account.ending:
        return f"{account.model} was not asked: {account.ending}."
    tokens = f"{'about ' * account.is_estimated}{account.tokens:,} tokens"
    work = f"{pluralize(account.drafts, 'draft')} in {pluralize(account.rounds, 'round')}"
    ending = f" They stopped because {account.ending}." if account.ending else ""
    return f"{account.model}, {work}, {pluralize(account.requests, 'request')}, {tokens}.{ending}"


def competing_hint(target: TargetResult) -> str:
    profile = target.profile
    if not profile or (profile.limit_competing or 0.0) < WORTH_COMPETING * profile.limit:
        return ""
    ceiling = f"from {ratio(profile.limit)} to {ratio(profile.limit_competing or 0.0)}"
    return f"`library-calls: compete` looks worth trying: it raises the estimated limit {ceiling}."


def _noun(target: TargetResult) -> str:
    return "kernel" if target.kind != "model" else "command" if target.is_command else "model"


def _terminal_target(target: TargetResult) -> list[str]:
    # A failure's cause goes to stderr, and is not said twice.
    details = [] if target.outcome == "failed" else target.reason.splitlines()
    details += [
        f"{case.case}: {milliseconds(case.baseline_ms)} -> {milliseconds(case.optimized_ms)}, "
        f"{ratio(case.speedup)} (99%: {interval(case)})"
        for case in target.cases
    ]
    details += [f"{each.file}: {each.description}" for each in target.replacements]
    details += [
        f"replaced {each.library_call}" for each in target.replacements if each.library_call
    ]
    details += filter(None, [competing_hint(target)])
    details += [f"dropped {each.description}: {each.verdict.reason}" for each in target.dropped]
    details += advice(target)
    if target.agents:
        details.append(f"agents: {agents_account(target.agents)}")
    if target.gates:
        details.append("gates: " + ", ".join(f"{gate.name} {gate.status}" for gate in target.gates))
    return [f"{target.name}: {target.outcome}", *(f"  {line}" for line in details)]
