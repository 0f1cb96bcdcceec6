"""Checks that a finished run may be shown, and renders it for a comment, a check and a job.

If the follow-up cannot be published for any reason, those texts hold the report and the patch.
"""

import functools
from dataclasses import dataclass

from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish.branch import OfferStatus
from kernelopt.bot.publish.conversation import append_error, format_lead
from kernelopt.bot.publish.markers import Sticky
from kernelopt.engine import report
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.core.types import GATES, Result, TargetResult
from kernelopt.engine.report.comparison import are_equal
from kernelopt.engine.report.sections import fold
from kernelopt.engine.store.rundir import Patch

# GitHub takes 65,536 characters in a body, and 1 MiB in a job's summary. The rest is for a marker
# and our own sentences.
MAX_REPORT_BYTES = 55_000
MAX_SUMMARY_BYTES = 900_000
MAX_COMPARISON_BYTES = 20_000

STOPPED = OfferStatus(
    "kernelopt was stopped before it had published this.", undelivered=True, interrupted=True
)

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
    """A verified run finished on the commit `sha`, and its patch may be shown and offered."""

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

    def render(self, status: OfferStatus, limit: int) -> str:
        """Return the search's report, with the patch in it if no pull request has that."""
        diff = ""
        # Publishing fails for the same cause, and reports it.
        with ignoring("showing the patch", BadInput, GitError, OSError):
            diff = self.diff if status.undelivered and self.patch else ""
        text = report.render(self.result.without_comparisons(), patch_diff=diff, limit=limit)
        return text if redact(diff) == diff else f"{text}\n{_MASKED}\n"

    def render_follow_up(self, footer: str) -> str:
        return (
            f"{report.render(self.result.without_comparisons(), limit=MAX_REPORT_BYTES)}\n{footer}"
        )

    def describe(self, status: OfferStatus) -> Publication:
        lead = format_intro(self.sha, report.render_headline(self.result), status)
        compared = report.render_comparisons(self.result.comparisons, MAX_COMPARISON_BYTES)
        short = long = ""
        if any(target.stop_cause != "search-off" for target in self.result.targets):
            short = long = self.render(status, MAX_SUMMARY_BYTES)
        if _count_bytes(lead, compared, long) > MAX_REPORT_BYTES:
            short = self.render(status, MAX_REPORT_BYTES - _count_bytes(compared))
        # A job that is run again passes on a settled commit, so one that is too slow never is.
        is_open = status.failure or status.interrupted or self.result.is_too_slow
        is_settled = is_decided(self.result) and not is_open
        return Publication(
            Sticky(self.sha, "settled" if is_settled else "unsettled"),
            _join(lead, compared, self._abridge(status, short)),
            _join(lead, compared, short),
            _join(lead, compared, long),
            status.pull,
            status.failure,
        )

    def _abridge(self, status: OfferStatus, text: str) -> str:
        """Return what the comment shows of the search's report, below the comparisons."""
        if status.pull:
            return ""
        has_gap = any(not target.comparison for target in self.result.targets)
        if self.patch or has_gap or not is_decided(self.result):
            return text
        if are_equal(self.result.comparisons):
            return ""
        return fold("The search for faster kernels", text)

    def _require_gates(self) -> None:
        # A run directory may come from anywhere, so its own claims are checked against each other.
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


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _count_bytes(*texts: str) -> int:
    return len(_join(*texts).encode(errors="replace"))


def is_decided(result: Result) -> bool:
    return not find_undecided(result)


def format_intro(sha: str, verdict: str, status: OfferStatus) -> str:
    """Return what stands above a report: the verdict, the follow-up's fate, and any error."""
    lead = format_lead(sha, verdict, status.note)
    return append_error(lead, status.failure) if status.failure else lead


def find_undecided(result: Result) -> list[TargetResult]:
    # A target that is skipped for lack of time has an exit code, and one without inputs has none.
    decided = ("improved", "kept", "skipped")
    return [t for t in result.targets if t.outcome not in decided or t.exit_code]
