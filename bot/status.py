"""Shows where a run stands, in the sticky comment and in a check run."""

import logging

from kernelopt.bot.github import Conclusion, GitHub
from kernelopt.bot.markers import Sticky
from kernelopt.bot.publish import Publication, is_decided
from kernelopt.bot.resources import Pull
from kernelopt.bot.thread import Thread, sentence, with_error
from kernelopt.engine import report
from kernelopt.engine.errors import CouldNotRun, KerneloptError
from kernelopt.engine.types import Result

log = logging.getLogger(__name__)


class Status:
    def __init__(self, github: GitHub, pull: Pull, run_id: str, *, blocking: bool) -> None:
        self._github = github
        self._thread = Thread(github, pull.number)
        self._sha = pull.tip
        # Branch protection lets a neutral check through.
        self._undecided: Conclusion = "failure" if blocking else "neutral"
        self._check = github.start_check(self._sha, run_id)
        self._thread.set_sticky(Sticky(self._sha, "running"), sentence(self._sha, "Running"))

    def finish(self, result: Result, publication: Publication) -> None:
        conclusion = "success" if is_decided(result) else self._undecided
        self._finish_check(conclusion, report.headline(result), publication.summary)
        # Last, because a job that is run again takes this as the sign that all was done.
        self._thread.set_sticky(publication.state, publication.comment)

    def stop(self, title: str, *, settled: bool = False, error: Exception | None = None) -> None:
        """Ends without a result. It tries once: a cancelled job has about ten seconds left."""
        text = sentence(self._sha, title)
        if isinstance(error, (KerneloptError, OSError)):
            text = with_error(text, error)
        try:
            with self._github.api.without_retries():
                self._finish_check(self._undecided, title, text)
                # The run that superseded this one may have written there already.
                if self._thread.state() == Sticky(self._sha, "running"):
                    state = Sticky(self._sha, "settled" if settled else "unsettled")
                    self._thread.set_sticky(state, text)
        except CouldNotRun as failure:
            log.warning("could not say that the run ended: %s", failure)

    def _finish_check(self, conclusion: Conclusion, title: str, summary: str) -> None:
        if self._check:
            self._github.finish_check(self._check, conclusion, title, summary)
