"""Removes the stale edits from the files that a run concerns, before it searches."""

import functools
from dataclasses import dataclass, replace

from kernelopt.engine.backends.handwritten.commands import Commands, make_target
from kernelopt.engine.backends.handwritten.edits import guards, staleness
from kernelopt.engine.backends.handwritten.edits.fingerprints import Stamper
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import Case
from kernelopt.engine.core.types import Job, Retired, Target
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.store.checkout import Checkout


@dataclass(frozen=True)
class Pruned:
    """This is a checkout without its stale edits, and the findings on all of its edits."""

    checkout: Checkout
    targets: tuple[Target, ...]  # the job's, and then the other kernels that lost an edit
    findings: tuple[Finding, ...]

    @property
    def retired(self) -> tuple[Retired, ...]:
        found = (
            Retired(
                each.target.name,
                each.guard.path,
                (each.target.symbol or "",),
                f"the edit in {each.guard.function} is stale: {each.reason}",
                each.guard.kind,
            )
            for each in self.findings
            if each.is_removable
        )
        return tuple(dict.fromkeys(found))

    @property
    def notes(self) -> tuple[str, ...]:
        left = (each for each in self.findings if each.status == "stale" and not each.is_removable)
        return tuple(dict.fromkeys(map(_format_note, left)))


def prune(job: Job, checkout: Checkout, commands: Commands) -> Pruned:
    """Remove the stale edits in the job's files. Those in other files are only reported."""
    kernels = {target.name for target in job.targets if target.kind != "model"}
    cases = [Case(call, launch) for call in commands.calls for launch in call.launches]
    concerned = [target.path for target in job.targets if target.kind != "model"]
    concerned += [case.call.path for case in cases if make_target(case.launch).name in kernels]
    concerned += [stale.folder for stale in job.stale if stale.kind != "model"]
    # A working tree may hold a data set, so only a commit is searched for edits.
    others = guards.find_edited_files(checkout.root) if job.head_sha else []
    lines = [line for target in job.targets for line in target.commands]
    homes = {case.call.path: case.call.home for case in cases}

    def stamper(path: str) -> Stamper:
        home = homes.get(path) or staleness.guess_home(path, lines)
        return Stamper(commands.pool.runner, checkout, path, home)

    patch, findings = {}, list[Finding]()
    for path in dict.fromkeys((*concerned, *others)):
        found = staleness.judge_by_text(checkout, path)
        is_concerned = path in concerned or any(each.target.name in kernels for each in found)
        if not is_concerned or checkout.find_edit_obstacle(path):
            if any(each.status != "stale" for each in found):
                with ignoring(f"checking the versions in {path}", WorkerFailed, OutOfTime):
                    found = staleness.judge_by_text(checkout, path, commands.environment)
            findings += [replace(each, is_removable=False) for each in found]
            continue
        if any(each.guard.has_fingerprint for each in found):
            found = staleness.judge(stamper(path), lambda: commands.environment)
        if any(each.is_removable for each in found):
            patch[path] = staleness.remove(functools.partial(stamper, path), found)
        findings += found
    # A recorded kernel that loses an edit is searched again.
    removed = [each.guard for each in findings if each.is_removable]
    launches = (case.launch for guard in removed for case in cases if guard.is_at(case))
    targets = (make_target(launch, commands.recorded) for launch in launches)
    added = {target.name: target for target in targets if target.name not in kernels}
    return Pruned(checkout.patched(patch), (*job.targets, *added.values()), tuple(findings))


def _format_note(finding: Finding) -> str:
    guard = finding.guard
    where = f" on {guard.gpu or 'a CPU'}" if finding.has_same_text else ""
    return (
        f"The edit of {finding.target.symbol} in {guard.path} is stale: {finding.reason}. "
        f"`kernelopt check --refresh`{where} renews or removes it."
    )
