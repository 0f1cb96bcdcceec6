"""What a process of the service does with its tasks."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from structlog.contextvars import bound_contextvars

from kernelopt.bot import pipeline, policy
from kernelopt.bot.api import Unavailable
from kernelopt.bot.credentials import NO_CREDENTIALS, Credentials
from kernelopt.bot.database import Database
from kernelopt.bot.events import Event
from kernelopt.bot.git import GitError
from kernelopt.bot.github import GitHub
from kernelopt.bot.jobs import Jobs, Stage, Task
from kernelopt.bot.pipeline import DidNotRun, Engine, Machine
from kernelopt.bot.remote import BranchMoved
from kernelopt.bot.repositories import Repositories
from kernelopt.bot.storage import Storage
from kernelopt.engine import report
from kernelopt.engine.errors import KerneloptError

RETRY_DELAYS_S = (5, 30, 120, 600, 1800, 3600)

log = logging.getLogger(__name__)


class _ShuttingDown(BaseException):
    """DBOS would record an Exception as the task's end. This one leaves it to be taken over."""


class Service:
    def __init__(
        self,
        database: Database,
        credentials: Credentials | None,
        repositories: Repositories,
        storage: Storage,
        engine: Engine,
    ) -> None:
        self._credentials = credentials
        self._repositories = repositories
        self._storage = storage
        self._engine = engine
        self._jobs = Jobs(database, self._work)
        self._stopping = threading.Event()

    @contextlib.contextmanager
    def working_on(self, stages: list[Stage]) -> Iterator[None]:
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
    def has_credentials(self) -> bool:
        return self._credentials is not None

    @property
    def database_is_up(self) -> bool:
        return self._jobs.database_is_up

    def serves(self, repository: str) -> bool:
        return self._repositories.host_for(repository) is not None

    def store(self, delivery: str, event: Event) -> None:
        self._jobs.enqueue(Task(delivery, event))

    def _work(self, task: Task) -> Task | None:
        event = task.event
        where = {"delivery": task.delivery, "repository": event.repository, "pull": event.number}
        with bound_contextvars(**where):
            try:
                return self._do(task)
            except (Unavailable, GitError, BranchMoved, OSError) as error:
                if task.attempt < len(RETRY_DELAYS_S):
                    delay_s = RETRY_DELAYS_S[task.attempt]
                    log.warning("will retry", extra={"reason": str(error), "delay_s": delay_s})
                    return task.again(delay_s)
                log.error("failed", extra={"reason": str(error)})
            except KerneloptError as error:
                log.error("failed", extra={"reason": str(error)})
        return None

    def _do(self, task: Task) -> Task | None:
        assert self._credentials
        github = GitHub(self._credentials, task.event.repository)
        if task.stage == "triage":
            reason = policy.triage(github, task.event)
        elif host := self._repositories.host_for(task.event.repository):
            machine = Machine(self._engine, self._storage, host, self._progress)
            ending = pipeline.run(github, task.event, machine)
            if not isinstance(ending, DidNotRun):
                fields = {"verdict": report.headline(ending.result), "run": ending.directory.path}
                log.info("finished", extra={name: str(value) for name, value in fields.items()})
                return None
            reason = ending.reason
        else:
            reason = "This worker's --repositories does not list the repository."
        if reason is None:
            return task.next_stage()
        log.info("no run", extra={"reason": reason})
        return None

    def _progress(self, text: str) -> None:
        if self._stopping.is_set():
            raise _ShuttingDown
        log.info("progress", extra={"text": text})
