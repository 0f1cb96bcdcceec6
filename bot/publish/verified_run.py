"""Turns a finished run into a follow-up, and into the words for the source pull request.

Whatever keeps the follow-up from being published, the words hold the report and the patch.
"""

import functools
from dataclasses import dataclass

from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish.branch import Standing
from kernelopt.bot.publish.conversation import sentence, with_error
from kernelopt.bot.publish.markers import Sticky
from kernelopt.engine import report
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.core.types import GATES, Result, TargetResult
from kernelopt.engine.store.rundir import Patch

# GitHub takes 65,536 characters in a body, and 1 MiB in a job's summary. The rest is for a marker
# and our own sentences.
REPORT_LIMIT = 55_000
JOB_SUMMARY_LIMIT = 900_000

STOPPED = Standing("kernelopt was stopped before it had published this.", undelivered=True)

_MASKED = (
    "Text that looks like a secret is masked in this copy of the patch. "
    "`patch.diff` in the run directory is exact."
)


@dataclass(frozen=True)
class Publication:
    state: Sticky
    comment: str  # for the sticky comment
    check_summary: str  # the same with the report, even if the follow-up has it
    job_summary: str  # the same again, with far more room
    follow_up: Pull | None
    failure: Exception | None  # what kept the follow-up from being updated


class VerifiedRun:
    """A finished run on the commit `sha` of `repo`, whose patch may be shown and offered."""

    def __init__(self, repo: Repository, sha: str, result: Result, patch: Patch) -> None:
        self.sha, self.result, self.patch = sha, result, patch
        self._repo = repo
        if patch:
            self._require_gates()

    @functools.cached_property
    def commit(self) -> str:
        return self._repo.commit_patch(
            self.sha, self.patch, report.render_commit_message(self.result)
        )

    @functools.cached_property
    def diff(self) -> str:
        return self._repo.run("diff-tree", "-p", self.sha, self.commit).decode(errors="replace")

    def render(self, standing: Standing, limit: int) -> str:
        """Return the report, with the patch in it if no pull request has that."""
        try:
            diff = self.diff if standing.undelivered and self.patch else ""
        except (BadInput, GitError, OSError):  # publishing fails for the same cause, and says so
            diff = ""
        text = report.render(self.result, patch_diff=diff, limit=limit)
        return text if redact(diff) == diff else f"{text}\n{_MASKED}\n"

    def describe(self, standing: Standing) -> Publication:
        lead = introduce(self.sha, report.render_headline(self.result), standing)
        short = long = f"{lead}\n\n{self.render(standing, JOB_SUMMARY_LIMIT)}"
        if len(long.encode(errors="replace")) > REPORT_LIMIT:
            short = f"{lead}\n\n{self.render(standing, REPORT_LIMIT)}"
        is_settled = is_decided(self.result) and not standing.failure and standing is not STOPPED
        state = Sticky(self.sha, "settled" if is_settled else "unsettled")
        comment = lead if standing.pull else short
        return Publication(state, comment, short, long, standing.pull, standing.failure)

    def _require_gates(self) -> None:
        # A run directory may come from anywhere, so its own claims are held against each other.
        if self.result.needs_regating:
            raise BadInput(
                "an older kernelopt verified this patch, and the gates have become stricter "
                "since: `kernelopt pr --resume RUN_DIR` gates it again"
            )
        if self.result.improved:
            passed = ({gate.name for gate in t.gates if gate.passed} for t in self.result.improved)
            verified = all(names == set(GATES) for names in passed)
        else:
            verified = prune.is_removal(functools.partial(self._repo.read, self.sha), self.patch)
        if not verified:
            raise BadInput("this run holds a patch that did not pass all four gates")


def is_decided(result: Result) -> bool:
    return not find_undecided(result)


def introduce(sha: str, verdict: str, standing: Standing) -> str:
    """Return what stands above a report: the verdict, the follow-up's fate, and any error."""
    lead = sentence(sha, verdict, standing.note)
    return with_error(lead, standing.failure) if standing.failure else lead


def find_undecided(result: Result) -> list[TargetResult]:
    # A target that is skipped for lack of time has an exit code, and one without inputs has none.
    decided = ("improved", "kept", "skipped")
    return [t for t in result.targets if t.outcome not in decided or t.exit_code]
