"""Shows where a run stands, in the sticky comment and in a check run."""

import logging

from kernelopt.bot.github import api
from kernelopt.bot.github.api import Refused, Unavailable
from kernelopt.bot.github.client import Conclusion, GitHub
from kernelopt.bot.github.resources import CheckRun, Pull
from kernelopt.bot.publish.annotations import list_annotations
from kernelopt.bot.publish.conversation import Conversation, append_error, format_lead
from kernelopt.bot.publish.markers import Phase, Sticky
from kernelopt.bot.publish.verified_run import MAX_COMPARISON_BYTES, Publication, is_decided
from kernelopt.engine import report
from kernelopt.engine.core.errors import CouldNotRun, KerneloptError
from kernelopt.engine.core.types import Result
from kernelopt.engine.report import comparison
from kernelopt.engine.report.comparison import Comparisons

log = logging.getLogger(__name__)


class Status:
    def __init__(self, github: GitHub, pull: Pull, *, blocking: bool) -> None:
        self._github = github
        self._conversation = Conversation(github, pull.number)
        self._sha = pull.tip
        # Branch protection lets a neutral check through.
        self._undecided: Conclusion = "failure" if blocking else "neutral"
        self._check: CheckRun | None = None
        self._compared: Comparisons = {}
        self._is_annotated = False

    def start_check(self, run_id: str) -> None:
        self._check = self._github.start_check(self._sha, run_id)
        self._is_annotated = bool(self._check and self._check.output.annotations_count)

    def say_running(self, job_url: str) -> None:
        link = job_url and f"[The job]({job_url}) will have the report too."
        try:
            self._conversation.say(self._sha, "running", "Running", link)
        except Refused as refusal:  # the check and the job can still show the result
            log.warning("%s", refusal)

    def say_compared(self, comparisons: Comparisons, job_url: str) -> None:
        """Post the comparisons while the search runs. No failure here may end the search."""
        self._compared = comparisons
        if not comparisons:
            return
        link = job_url and f"[The job]({job_url}) will have the report too."
        text = self._format("Searching for faster kernels", link)
        try:
            with self._github.api.limit_wait(0):
                # The run that superseded this one may have written there already.
                if self._conversation.read_state() == (running := Sticky(self._sha, "running")):
                    self._conversation.set_sticky(running, text)
                self._annotate(comparison.render_headline(comparisons), text)
        except CouldNotRun as failure:
            log.warning("could not post the comparison before the search: %s", failure)

    def finish(self, result: Result, publication: Publication) -> CouldNotRun | None:
        """Write the check and the comment, each even if the other fails. Return what failed."""
        conclusion: Conclusion = "neutral" if publication.failure else "success"
        if not is_decided(result):
            conclusion = self._undecided
        self._compared = result.comparisons
        failure = self._finish_check(
            conclusion, report.render_headline(result), publication.check_summary
        )
        # A job that is run again takes a settled comment as the sign that all was done.
        state = Sticky(self._sha, "unsettled") if failure else publication.state
        try:
            self._conversation.set_sticky(state, publication.comment)
        except CouldNotRun as error:
            return error
        return failure

    def stop(self, title: str, *, settled: bool = False, error: Exception | None = None) -> None:
        """End without a result. Only this takes "Running" away, so it waits out a rate limit."""
        text = self._format(title)
        if isinstance(error, (KerneloptError, OSError)):
            text = append_error(text, error)
        # After `Unavailable`, the waiting has been done already.
        with self._github.api.limit_wait(0 if isinstance(error, Unavailable) else api.MAX_WAIT_S):
            self._end("settled" if settled else "unsettled", title, text)

    def interrupt(self, unpublished: Publication | None) -> None:
        """End at once, since a cancelled job has about ten seconds left."""
        text = unpublished.comment if unpublished else self._format("Interrupted")
        with self._github.api.limit_wait(0):
            self._end("unsettled", "Interrupted", text)

    def _format(self, title: str, note: str = "") -> str:
        """Return the comment of a run without a result, which keeps what has been compared."""
        verdict = ". ".join(filter(None, [comparison.render_headline(self._compared), title]))
        details = report.render_comparisons(self._compared, MAX_COMPARISON_BYTES)
        return f"{format_lead(self._sha, verdict, note)}\n\n{details}".rstrip()

    def _annotate(self, title: str, summary: str) -> None:
        """Annotate the check, unless it has its annotations from this or an earlier try."""
        annotations = [*list_annotations(self._compared)]
        if self._check and annotations and not self._is_annotated:
            self._github.annotate_check(self._check, title, summary, annotations)
            self._is_annotated = True

    def _end(self, phase: Phase, title: str, text: str) -> None:
        try:
            # The run that superseded this one may have written there already.
            if self._conversation.read_state() == Sticky(self._sha, "running"):
                self._conversation.set_sticky(Sticky(self._sha, phase), text)
        except CouldNotRun as failure:
            log.warning("could not say that the run ended: %s", failure)
        self._finish_check(self._undecided, title, text)

    def _finish_check(self, conclusion: Conclusion, title: str, summary: str) -> CouldNotRun | None:
        if any(each.exceeds_limit for each in self._compared.values()):
            conclusion = "failure"
        try:
            if self._check:
                self._annotate(title, summary)
                self._github.finish_check(self._check, conclusion, title, summary)
        except CouldNotRun as failure:
            log.warning("could not finish the check: %s", failure)
            return failure
        return None
