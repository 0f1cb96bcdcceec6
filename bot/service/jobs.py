"""Keeps jobs as durable DBOS workflows. A delivery is triaged at once, then waits for a GPU."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from dbos import DBOS, DBOSPortableJSONSerializer, SetEnqueueOptions, SetWorkflowID
from sqlalchemy.exc import SQLAlchemyError

from kernelopt.bot.events import Event
from kernelopt.bot.service.database import Database
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import CouldNotRun

# DBOS gives a process only the jobs of its own version, which by default is a hash of the code.
# This one and the names of the workflow, step and queues are stored, and so must stay.
FORMAT_VERSION = "1"

POLL_S = 0.5
SWEEP_S = 2.0
SHUTDOWN_S = 20
RETENTION = timedelta(days=7)  # GitHub lets a delivery be sent again for three
_MAX_RECOVERIES = 25  # a job that kills its worker must not do so for ever
_FINISHED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]

Stage = Literal["triage", "run"]

_CONCURRENCY: dict[Stage, int] = {"triage": 2, "run": 1}  # in one process

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    delivery: str
    event: Event
    stage: Stage = "triage"
    attempt: int = 0
    delay_s: float = 0.0


class Jobs:
    """The job queue calls `work` on each task, and enqueues the task that it returns, if any."""

    def __init__(self, database: Database, work: Callable[[Task], Task | None]) -> None:
        self._database = database
        self._stopped = threading.Event()
        self.database_is_up = True
        DBOS(
            config={
                "name": "kernelopt",
                "system_database_url": database.url,
                "application_version": FORMAT_VERSION,
                "executor_id": str(database.process),
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
            }
        )

        @DBOS.step(name="work")
        def step(task: Any) -> Any:
            return codec.encode(work(codec.decode(Task, task)))

        @DBOS.workflow(name="task", max_recovery_attempts=_MAX_RECOVERIES)
        def workflow(task: Any) -> None:
            if following := step(task):
                self.enqueue(codec.decode(Task, following))

        self._workflow = workflow

    def start(self, stages: list[Stage]) -> None:
        DBOS.listen_queues(stages)
        DBOS.launch()
        for stage, concurrency in _CONCURRENCY.items():
            DBOS.register_queue(
                stage,
                worker_concurrency=concurrency,
                partition_concurrency=1,
                polling_interval_sec=POLL_S,
            )
        threading.Thread(target=self._maintain, name="housekeeping", daemon=True).start()

    def stop(self) -> None:
        """Take no new task, and give those in flight a moment to end."""
        self._stopped.set()
        DBOS.destroy(workflow_completion_timeout_sec=SHUTDOWN_S)

    def enqueue(self, task: Task) -> None:
        # Each stage has one task at a time for a pull request, across all processes.
        pull = f"{task.event.repository.lower()}#{task.event.number}"
        options = SetEnqueueOptions(queue_partition_key=pull, delay_seconds=task.delay_s or None)
        with SetWorkflowID(f"{task.delivery}:{task.stage}:{task.attempt}"), options:
            DBOS.enqueue_workflow(task.stage, self._workflow, codec.encode(task))

    def _maintain(self) -> None:
        suspects: set[str] = set()
        next_purge = 0.0
        while not self._stopped.is_set():
            try:
                self._database.keep_alive()
                self.database_is_up = True
                suspects = self._recover_orphans(suspects)
                if time.monotonic() >= next_purge:
                    _purge(datetime.now().astimezone() - RETENTION)
                    next_purge = time.monotonic() + 3600
            except (CouldNotRun, SQLAlchemyError) as error:
                self.database_is_up, suspects = False, set()
                log.warning("%s", error)
            self._stopped.wait(SWEEP_S)

    def _recover_orphans(self, suspects: set[str]) -> set[str]:
        """Put the tasks of dead processes back in their queues, and return who seems gone."""
        pending = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
        others = {task.executor_id for task in pending} - {str(self._database.process)}
        gone = {other for other in others if other and self._database.is_gone(int(other))}
        # One that only lost its lock has it again by the next sweep.
        dead = gone & suspects if self._database.may_drop_locks else gone
        if recovered := DBOS.recover_workflows(sorted(dead)):
            log.info("took over", extra={"tasks": [task.workflow_id for task in recovered]})
        return gone


def _purge(before: datetime) -> None:
    while old := DBOS.list_workflows(
        status=_FINISHED,
        end_time=before.isoformat(),
        limit=500,
        load_input=False,
        load_output=False,
    ):
        DBOS.delete_workflows([task.workflow_id for task in old])
