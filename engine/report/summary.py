"""This module states a run's verdict in one line, and in a short form for a terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kernelopt.engine.core.types import (
    AgentsAccount,
    MatchSummary,
    Outcome,
    RenewalMethod,
    Result,
    TargetResult,
)
from kernelopt.engine.report import comparison
from kernelopt.engine.report.advice import advise
from kernelopt.engine.report.figures import format_interval, format_ms
from kernelopt.engine.report.text import sanitize

MIN_COMPETE_GAIN = 1.5  # over the roofline with library calls kept, since few runs reach either
ONLY_UNDER_COMPILE = "Replacements act only under torch.compile; eager calls run as before."
_FALLBACK = (
    "Other shapes, GPUs or versions fall back to the compiler's kernels, as does "
    "`KERNELOPT_DISABLE=1`."
)
_DYNAMIC_REWRITES = (
    "In a graph with dynamic sizes, a rewrite also serves sizes that no gate checked or timed."
)
TRY_REWRITES = (
    "These rules change library calls, so they run only under `library-calls: compete`. "
    "On a pull request, `/kernelopt compete` tries them once."
)
ONLY_AS_RECORDED = (
    "A kernel speedup is that of the function that launches it, and not of the whole command. "
    "Row counts outside an edit's range run as before. So do other shapes, dtypes and GPUs, and "
    "a kernel that is changed later."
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
RENEWALS: dict[RenewalMethod, str] = {
    "rebuilt": "rebuilt from the recipe",
    "stored": "tried as stored",
    "searched": "left to a search",
    "dropped": "dropped",
}
_VERDICTS: dict[Outcome, str] = {
    "failed": "Could not run",
    "paused": "Paused before a verdict",
    "unmeasured": "No speed was measured",
    "kept": "No verified speedup",
    "skipped": "Nothing was run",
}


def render_headline(result: Result) -> str:
    """Return the verdicts in one line. It quotes no repository text, so it is safe anywhere."""
    compared = comparison.render_headline(result.comparisons)
    if result.targets and all(target.stop_cause == "search-off" for target in result.targets):
        return compared or "No speed was compared"
    if not compared:
        return _state_search(result)
    return f"{compared}. {'With the patch, ' * bool(result.improved)}{_state_search(result)}"


def _state_search(result: Result) -> str:
    edits = sum(each.kind != "model" for each in result.retired)
    counts = {"earlier replacement": len(result.retired) - edits, "stale edit": edits}
    retired = " and ".join(pluralize(count, noun) for noun, count in counts.items() if count)
    return _state_verdict(result) + f"; {retired} retired" * bool(retired)


def _state_verdict(result: Result) -> str:
    counts = Counter(target.outcome for target in result.targets)
    present = [outcome for outcome in OUTCOMES if counts[outcome]]
    nouns = {_choose_noun(target) for target in result.targets}
    noun = nouns.pop() if len(nouns) == 1 else "target"
    if not present:
        return "No models to optimize"
    tally = ", ".join(
        f"{pluralize(counts[outcome], noun) if outcome == present[0] else counts[outcome]} "
        + OUTCOMES[outcome]
        for outcome in present
    )
    if result.improved:
        has_edits = any(target.kind != "model" for target in result.improved)
        baseline = "before" if has_edits else "torch.compile"
        gain = f"{format_speedups(result.targets)} faster than {baseline}"
        return f"{gain}{_state_step(result.improved)}: {tally}".lstrip()
    # "Could not run" is the verdict only when nothing else did.
    ran = [outcome for outcome in present if outcome not in ("failed", "skipped")]
    if present == ["failed"]:
        return f"Could not run {pluralize(counts['failed'], noun)}"
    return f"{_VERDICTS[(ran or present)[0]]}: {tally}"


def _state_step(improved: Sequence[TargetResult]) -> str:
    """Return the gain that a command's user will see, with all its work around the model."""
    if len(improved) > 1 or not (step := improved[0].step):
        return ""
    return f" ({step.baseline_ms / step.optimized_ms:.2f}x for a whole step)"


def render_commit_message(result: Result) -> str:
    has_models = any(target.kind == "model" for target in result.improved)
    subject = "Add verified kernel replacements" if has_models else "Apply verified kernel edits"
    if result.retired and not result.improved:
        are_edits = all(each.kind != "model" for each in result.retired)
        subject = f"Retire stale kernel {'edits' if are_edits else 'replacements'}"
    return f"{subject}\n\n{_state_search(result)}."


def render_terminal(result: Result) -> str:
    lines = [render_headline(result)]
    for target in result.targets:
        lines += ["", *_describe_target(target)]
    retired = [
        f"Retired {'' if each.kind == 'model' else 'from '}{each.name or each.file}: {each.reason}"
        for each in result.retired
    ]
    notes = [*retired, *result.notes, *describe_scope(result)]
    if notes:
        lines += ["", *notes]
    return sanitize("\n".join(lines))


def describe_scope(result: Result, *, with_fallback: bool = False) -> list[str]:
    """Return the sentences that say where the gains hold."""
    kinds = {target.kind for target in result.improved}
    for_models = f"{ONLY_UNDER_COMPILE} {_FALLBACK}" if with_fallback else ONLY_UNDER_COMPILE
    if with_fallback and any(target.rewrites for target in result.improved):
        for_models += f" {_DYNAMIC_REWRITES}"
    return [for_models] * ("model" in kinds) + [ONLY_AS_RECORDED] * bool(kinds - {"model"})


def format_speedups(targets: Iterable[TargetResult]) -> str:
    """Return the range of the speedups of those targets that improved."""
    speedups = [case.speedup for t in targets if t.outcome == "improved" for case in t.cases]
    if not speedups:
        return ""
    lowest, highest = f"{min(speedups):.2f}x", f"{max(speedups):.2f}x"
    return lowest if lowest == highest else f"{lowest} to {highest}"


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def describe_agents(account: AgentsAccount) -> str:
    if not account.requests and account.ending:
        return f"{account.model} was not asked: {account.ending}."
    tokens = f"{'about ' * account.is_estimated}{account.tokens:,} tokens"
    work = f"{pluralize(account.drafts, 'draft')} in {pluralize(account.rounds, 'round')}"
    ending = f" They stopped because {account.ending}." if account.ending else ""
    return f"{account.model}, {work}, {pluralize(account.requests, 'request')}, {tokens}.{ending}"


def describe_renewals(target: TargetResult) -> str:
    """Say what a refresh did with the entries of another torch, and whether it had to search."""
    counts = Counter(each.method for each in target.renewals)
    parts = [f"{counts[method]} {words}" for method, words in RENEWALS.items() if counts[method]]
    ending = "" if counts["searched"] else " Nothing was searched."
    earlier = pluralize(len(target.renewals), "replacement")
    return f"Of {earlier} for other versions: {', '.join(parts)}.{ending}" if parts else ""


def suggest_compete(target: TargetResult) -> str:
    profile = target.profile
    if not profile or (profile.limit_competing or 0.0) < MIN_COMPETE_GAIN * profile.limit:
        return ""
    gain = f"from {profile.limit:.2f}x to {profile.limit_competing:.2f}x"
    return f"`library-calls: compete` looks worth trying: it raises the roofline speedup {gain}."


def suggest_compiling(target: TargetResult) -> str:
    return (target.compile_hint or "") and (
        "The command does not compile this model, so it was searched as if it did. To get "
        f"replacements, {target.compile_hint}. Then run kernelopt again."
    )


def describe_step(target: TargetResult) -> str:
    if not (step := target.step):
        return ""
    return (
        f"A whole step of the command took {format_ms(step.baseline_ms)} without the patch and "
        f"{format_ms(step.optimized_ms)} with it, {step.baseline_ms / step.optimized_ms:.2f}x "
        f"(medians of at least {step.steps} steps, in one run each)."
    )


def _choose_noun(target: TargetResult) -> str:
    return "kernel" if target.kind != "model" else "command" if target.is_command else "model"


def _describe_match(match: MatchSummary) -> str:
    state = "rewritten" if match.outcome == "rewritten" else "matched"
    if state == "matched" and match.saving_ms:
        state += f", and might save {format_ms(match.saving_ms)}"
    return f"{', '.join(match.sources)}: {match.description} ({match.rule}: {state})"


def _describe_target(target: TargetResult) -> list[str]:
    # A failure's cause goes to stderr, and is not said twice.
    details = [] if target.outcome == "failed" else target.reason.splitlines()
    if target.comparison and target.comparison.doubt != "head":
        details[:0] = comparison.describe_for_terminal(target.comparison)
    details += [
        f"{case.case}: {format_ms(case.baseline_ms)} -> {format_ms(case.optimized_ms)}, "
        f"{case.speedup:.2f}x (99%: {format_interval(case)})"
        for case in target.cases
    ]
    details += filter(None, [describe_step(target), suggest_compiling(target)])
    details += filter(None, [describe_renewals(target)])
    details += [
        f"{it.name} was {RENEWALS[it.method]}: {it.reason}" for it in target.renewals if it.reason
    ]
    details += [f"{each.file}: {each.description}" for each in target.replacements]
    details += [f"replaced {r.library_call}" for r in target.replacements if r.library_call]
    details += map(_describe_match, target.matches)
    details += [TRY_REWRITES] * any(each.outcome == "not-tried" for each in target.matches)
    details += filter(None, [suggest_compete(target)])
    details += [f"dropped {each.description}: {each.verdict.reason}" for each in target.dropped]
    details += advise(target)
    if target.agents:
        details.append(f"agents: {describe_agents(target.agents)}")
    if target.gates:
        details.append("gates: " + ", ".join(f"{gate.name} {gate.status}" for gate in target.gates))
    return [f"{target.name}: {target.outcome}", *(f"  {line}" for line in details)]
