"""Turns a finished run into a follow-up, and into the words for the source pull request."""

import functools
import itertools
from dataclasses import dataclass

from kernelopt.bot.branch import BRANCH_PREFIX, Proposal, Standing
from kernelopt.bot.followup import FollowUp
from kernelopt.bot.git import Repository
from kernelopt.bot.github import GitHub
from kernelopt.bot.markers import Offer, Sticky
from kernelopt.bot.remote import Remote
from kernelopt.bot.resources import Pull
from kernelopt.bot.thread import sentence
from kernelopt.engine import report, upkeep
from kernelopt.engine.errors import BadInput
from kernelopt.engine.rundir import Patch
from kernelopt.engine.types import GATES, Result, TargetResult

# GitHub takes 65,536 characters in a body. The rest is for a marker and our own sentences.
REPORT_LIMIT = 55_000
_RECENTLY_CLOSED = 100


@dataclass(frozen=True)
class Publication:
    state: Sticky
    comment: str  # for the sticky comment
    summary: str  # the same with the whole report, for a check run or a job's summary
    follow_up: Pull | None


def is_decided(result: Result) -> bool:
    return not _undecided(result)


def find_source(github: GitHub, sha: str) -> Pull:
    """The pull request whose head, or whose merge, is this commit."""
    for pulls in (github.pulls("open"), itertools.islice(github.pulls("closed"), _RECENTLY_CLOSED)):
        found = [
            pull
            for pull in pulls
            if pull.tip == sha
            and not pull.is_abandoned
            and not pull.head.name.startswith(BRANCH_PREFIX)
        ]
        if len(found) > 1:
            numbers = " and ".join(str(pull.number) for pull in found)
            raise BadInput(f"pull requests {numbers} are all at {sha:.12}: choose one with --pr")
        if found:
            return found[0]
    raise BadInput(
        f"no pull request in {github.repository} is at {sha:.12}, which this run measured: "
        "push that commit and open one, or measure the new head"
    )


def publish(
    github: GitHub, remote: Remote, source: Pull, result: Result, patch: Patch
) -> Publication:
    """`source` must have been read just now. Doing it twice changes nothing more."""
    if source.is_abandoned or result.head_sha != source.tip:
        now = "closed" if source.is_abandoned else f"at {source.tip:.12}"
        raise BadInput(
            f"this run measured {result.head_sha!s:.12}, and pull request {source.number} is {now}"
        )
    follow_up = FollowUp(github, remote, source)
    diff = None
    if patch:
        remote.fetch_commit(source.tip, source.number)
        commit = commit_run(remote.local, source.tip, result, patch)
        diff = remote.local.run("diff-tree", "-p", source.tip, commit).decode(errors="replace")
        if not diff:
            standing = follow_up.withdraw("its patch is in the branch already")
        elif source.is_fork and not source.is_merged:
            standing = Standing("This is a fork, so the patch is below.", undelivered=True)
        else:
            standing = follow_up.propose(_proposal(source, result, commit))
    elif _gain_is_gone(follow_up.pending, result):
        standing = follow_up.withdraw(f"there is no gain on {source.tip}")
    else:
        standing = follow_up.warn_if_outdated()
    lead = sentence(source.tip, report.headline(result), standing.note)
    details = report.render(
        result, patch_diff=diff if standing.undelivered else None, limit=REPORT_LIMIT
    )
    summary = f"{lead}\n\n{details}"
    state = Sticky(source.tip, "settled" if is_decided(result) else "unsettled")
    return Publication(state, lead if standing.pull else summary, summary, standing.pull)


def commit_run(repo: Repository, sha: str, result: Result, patch: Patch) -> str:
    # A run directory may come from anywhere, so its own claims are held against each other.
    if result.improved:
        passed = ({gate.name for gate in t.gates if gate.passed} for t in result.improved)
        verified = all(names == set(GATES) for names in passed)
    else:
        verified = upkeep.is_removal(functools.partial(repo.read, sha), patch)
    if not verified:
        raise BadInput("this run holds a patch that did not pass all four gates")
    return repo.commit_patch(sha, patch, report.commit_message(result))


def _proposal(source: Pull, result: Result, commit: str) -> Proposal:
    intro = (
        f"Follows #{source.number}, and was verified on {source.tip}. "
        "Close it without merging, and this change is not offered again."
    )
    what = "Faster kernels for" if result.improved else "Retire stale kernels after"
    return Proposal(
        commit,
        title=f"{what} #{source.number}",
        report=f"{report.render(result, limit=REPORT_LIMIT)}\n{intro}",
        offer=Offer.of(result),
    )


def _gain_is_gone(offer: Offer | None, result: Result) -> bool:
    """Not when one of the offer's own targets could not be run or measured."""
    return offer is not None and not any(offer.may_cover(t.path) for t in _undecided(result))


def _undecided(result: Result) -> list[TargetResult]:
    # A target that is skipped for lack of time has an exit code, and one without inputs has none.
    decided = ("improved", "kept", "skipped")
    return [t for t in result.targets if t.outcome not in decided or t.exit_code]
