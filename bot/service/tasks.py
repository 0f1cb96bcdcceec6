"""Does the service's tasks: triages a delivery, runs its job, and retries after an outage."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace

from structlog.contextvars import bound_contextvars

from kernelopt.bot import policy
from kernelopt.bot.events import Event
from kernelopt.bot.github.api import RateLimited
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.credentials import NO_CREDENTIALS, Credentials
from kernelopt.bot.pipeline import pull_request
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.bot.pipeline.pull_request import OUTAGES, Ran
from kernelopt.bot.pipeline.storage import Storage
from kernelopt.bot.policy import DidNotRun
from kernelopt.bot.publish.conversation import Conversation
from kernelopt.bot.service.database import Database
from kernelopt.bot.service.jobs import Jobs, Stage, Task
from kernelopt.bot.service.repositories import Repositories, find_host
from kernelopt.engine import report
from kernelopt.engine.core.errors import CouldNotRun, KerneloptError
from kernelopt.engine.core.redaction import redact

RETRY_DELAYS_S = (5, 30, 120, 600, 1800, 3600)
MAX_WAIT_S = 60.0  # past this, a job waits in its queue, and leaves the GPU to others
MAX_RATE_LIMITED_ATTEMPTS = 30

log = logging.getLogger(__name__)


class _ShuttingDown(BaseException):
    """This leaves a task to another process. DBOS would record an Exception as its end."""


class Service:
    """A process of the service stores deliveries, and works on the stages that it is given."""

    def __init__(
        self,
        database: Database,
        credentials: Credentials | None,
        repositories: Repositories,
        storage: Storage,
    ) -> None:
        self._credentials = credentials
        self.has_credentials = credentials is not None
        self._repositories = repositories
        self._storage = storage
        self._jobs = Jobs(database, self._work)
        self._stopping = threading.Event()

    @contextlib.contextmanager
    def work_on(self, stages: list[Stage]) -> Iterator[None]:
        if not self.has_credentials:
            log.warning("jobs cannot run, and are kept until they can: %s", NO_CREDENTIALS)
        self._jobs.start(stages if self.has_credentials else [])
        try:
            yield
        finally:
            self._stopping.set()
            self._jobs.stop()
            log.info("stopped")

    @property
    def database_is_up(self) -> bool:
        return self._jobs.database_is_up

    def serves(self, repository: str) -> bool:
        return find_host(self._repositories, repository) is not None

    def store(self, delivery: str, event: Event) -> None:
        """Store a delivery durably. The same delivery again changes nothing."""
        self._jobs.enqueue(Task(delivery, event))

    def _work(self, task: Task) -> Task | None:
        event = task.event
        where = {"delivery": task.delivery, "repository": event.repository, "pull": event.number}
        with bound_contextvars(**where):
            try:
                assert self._credentials
                github = GitHub(self._credentials, event.repository)
                with github.api.limit_wait(MAX_WAIT_S):
                    return self._do(github, task)
            except OUTAGES as error:
                if (delay_s := _retry_delay_s(error, task.attempt)) is not None:
                    log.warning("will retry", extra={"reason": str(error), "delay_s": delay_s})
                    return replace(task, attempt=task.attempt + 1, delay_s=delay_s)
                log.error("failed", extra={"reason": str(error)})
            except KerneloptError as error:
                log.error("failed", extra={"reason": str(error)})
            except Exception as error:
                log.exception("failed")
                # DBOS stores what is raised here.
                raise CouldNotRun(redact(f"{type(error).__name__}: {error}")) from None
        return None

    def _do(self, github: GitHub, task: Task) -> Task | None:
        ending: Ran | DidNotRun | None
        if task.stage == "triage":
            if (ending := policy.triage(github, task.event)) is None:
                return Task(task.delivery, task.event, "run")
        elif host := find_host(self._repositories, task.event.repository):
            machine = Machine(self._storage, host, self._progress, is_retry=task.attempt > 0)
            ending = pull_request.run(github, task.event, machine)
            if isinstance(ending, Ran):
                _conclude(ending)
                return None
            _end_earlier_attempt(Conversation(github, task.event.number))
        else:
            ending = DidNotRun("This worker's --repositories does not list the repository.")
        log.info("no run", extra={"reason": ending.reason})
        return None

    def _progress(self, text: str) -> None:
        if self._stopping.is_set():
            raise _ShuttingDown
        log.info("progress", extra={"text": text})


def _conclude(ran: Ran) -> None:
    """Log where the run is, and raise the outage that kept it from being published, if any."""
    fields = {"verdict": report.render_headline(ran.result), "run": str(ran.directory.path)}
    if ran.outage:
        log.warning("not published yet", extra=fields)
        raise ran.outage
    if failure := ran.status_failure or ran.publication.failure:
        log.error("not published", extra={**fields, "reason": str(failure)})
    log.info("finished", extra=fields)


def _end_earlier_attempt(conversation: Conversation) -> None:
    """Correct a "Running" comment, which is stale since runs of a pull request never overlap."""
    if (state := conversation.read_state()) and state.phase == "running":
        conversation.say(state.sha, "unsettled", "Interrupted")


def _retry_delay_s(error: Exception, attempt: int) -> float | None:
    if isinstance(error, RateLimited) and attempt < MAX_RATE_LIMITED_ATTEMPTS:
        return max(error.wait_s, RETRY_DELAYS_S[min(attempt, len(RETRY_DELAYS_S) - 1)])
    return RETRY_DELAYS_S[attempt] if attempt < len(RETRY_DELAYS_S) else None
