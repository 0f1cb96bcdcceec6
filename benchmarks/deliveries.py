"""Webhook deliveries with duplicates, while the service's processes get kill -9 at random.

    python -m benchmarks.deliveries sqlite --out benchmarks/results/deliveries.csv
    python -m benchmarks.deliveries postgres --workers 3 --out benchmarks/results/deliveries.csv

The service, its database and git are real. GitHub is the tests' fake, and the engine is their
stand-in, so that kills land in the service's own steps. It prints one JSON object, and exits with 1
if a job was lost or anything was doubled.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import requests
from dbos import DBOSClient

from benchmarks.rows import find_commit, save_rows
from tests.support import fake_github, postgres
from tests.support.project import BOT, Project, bot_environment, git
from tests.support.servers import wait_for
from tests.support.service import Process, Server, deliver

# Each pull request gets these in order, and three of its deliveries are sent a second time.
STORY = ("open", "push", "/kernelopt status", "push", "/kernelopt", "/kernelopt help", "push")
DUPLICATES = 3
PULLS_PER_REPOSITORY = 10
SECONDS_BETWEEN_KILLS = (3, 9)
UNFINISHED = ["ENQUEUED", "DELAYED", "PENDING"]


class Story:
    """One pull request, and all that its people do."""

    def __init__(self, project, branch, rng):
        self.project, self._branch = project, branch
        self.number, self.commands, self._sent = None, [], []
        self.steps = list(STORY)
        for _ in range(DUPLICATES):
            self.steps.insert(rng.randint(1, len(self.steps)), "duplicate")

    def next_delivery(self, rng):
        step = self.steps.pop(0)
        if step == "duplicate":
            event, payload, delivery = rng.choice(self._sent)
            # A redelivery keeps its id. A second webhook on the repository has ids of its own.
            return event, payload, rng.choice([delivery, str(uuid.uuid4())])
        if step == "open":
            self.number = self.project.propose(self._branch)
            event = "pull_request", self.project.pull_event(self.number)
        elif step == "push":
            self.project.push(self._branch)
            event = "pull_request", self.project.pull_event(self.number, "synchronize")
        else:
            self.commands.append(self.project.comment(self.number, step))
            event = "issue_comment", self.project.comment_event(self.number, self.commands[-1])
        self._sent.append((*event, str(uuid.uuid4())))
        return self._sent[-1]

    def audit(self, fake):
        """Counts each comment that was ever created, so deleting a double does not hide it."""
        repo, head = fake.repositories[self.project.repository], self.project.tip(self._branch)
        written = Counter(
            "sticky" if "kernelopt:sticky" in body else body.partition("\n")[0]
            for number, author, body in repo.created_comments
            if (number, author) == (self.number, BOT)
        )
        branch = f"kernelopt/pr-{self.number}"
        follow_ups = [pull for pull in repo.pulls.values() if pull["head"]["ref"] == branch]
        is_current = (
            any(pull["state"] == "open" and head in pull["body"] for pull in follow_ups)
            and git(repo.folder, "rev-parse", f"{branch}^") == head
            and f'{head}", "phase": "settled"' in self.project.sticky(self.number)
        )
        questions = sum(command["body"] != "/kernelopt" for command in self.commands)
        return Counter(
            doubled_comments=sum(written.values()) - len(written),
            doubled_pull_requests=max(len(follow_ups) - 1, 0),
            outdated_follow_ups=int(not is_current),
            missing_comments=1 + questions - len(written),
            missing_reactions=sum(not self.project.reactions(c) for c in self.commands),
        )


def timed_delivery(url, event, payload, delivery):
    """Seconds until it was acknowledged, or None if it was not."""
    start = time.perf_counter()
    with contextlib.suppress(requests.RequestException):
        if deliver(url, event, payload, delivery).status_code == 202:
            return time.perf_counter() - start
    return None


@contextlib.contextmanager
def killing(processes, rng, kills):
    done = threading.Event()

    def kill_and_restart():
        while not done.wait(rng.uniform(*SECONDS_BETWEEN_KILLS)):
            victim = rng.choice(processes)
            victim.kill()
            victim.start()
            kills["server" if isinstance(victim, Server) else "worker"] += 1

    thread = threading.Thread(target=kill_and_restart)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def send_all(stories, url, rng):
    """Each delivery is sent until it is acknowledged, as someone who redelivers by hand would."""
    ids, latencies, counts = set(), [], Counter()
    # In a process of its own, so that the fake's threads are not part of the time.
    with multiprocessing.get_context("spawn").Pool(1) as sender:

        def attempt(delivery):
            counts["attempts"] += 1
            return sender.apply(timed_delivery, (url, *delivery))

        while unfinished := [story for story in stories if story.steps][:10]:
            delivery = rng.choice(unfinished).next_delivery(rng)
            latencies.append(wait_for(lambda d=delivery: attempt(d), "an acknowledgement"))
            ids.add(delivery[2])
    return ids, latencies, counts["attempts"] - len(latencies)


def start_service(stack, folder, fake, database, workers):
    environment = bot_environment(fake)
    url = f"sqlite:///{folder}/server/jobs.sqlite"
    if database == "postgres":
        url = environment["KERNELOPT_DATABASE_URL"] = stack.enter_context(postgres.start()).url
    processes = [stack.enter_context(Server(folder / "server", environment)).ready()]
    for index in range(workers if database == "postgres" else 0):
        worker = Process(folder / f"worker-{index}", environment, "worker")
        processes.append(stack.enter_context(worker))
    client = DBOSClient(system_database_url=url)
    stack.callback(client.destroy)
    return processes, client


def measure(database, deliveries=1000, workers=3, seed=0):
    rng, kills, started = random.Random(seed), Counter(), time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="deliveries-")))
        fake = stack.enter_context(fake_github.start(folder / "github"))
        fake.checks_answers = False  # for speed: the requests are still checked
        processes, client = start_service(stack, folder, fake, database, workers)
        stories = []
        for index in range(deliveries // (len(STORY) + DUPLICATES)):
            if index % PULLS_PER_REPOSITORY == 0:
                project = Project(fake, folder).start()
            stories.append(Story(project, f"topic-{index}", rng))

        def tasks(**filters):
            return client.list_workflows(load_input=False, load_output=False, **filters)

        with killing(processes, random.Random(seed + 1), kills):
            ids, latencies, unanswered = send_all(stories, processes[0].url, rng)
            load = os.getloadavg()[1]
            wait_for(lambda: not tasks(status=UNFINISHED, limit=1), "the queues to empty", 1500)

        finished = {task.workflow_id: task for task in tasks()}
        damage = Counter(
            lost_jobs=sum(f"{delivery}:triage:0" not in finished for delivery in ids),
            failed_tasks=sum(task.status != "SUCCESS" for task in finished.values()),
            logged_errors=sum(len(process.logged(level="error")) for process in processes),
            requests_against_the_spec=len(fake.faults),
        )
        for story in stories:
            damage.update(story.audit(fake))
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return {
        "database": database,
        "workers": len(processes) - 1,
        "acknowledged": len(latencies),
        "distinct_ids": len(ids),
        "sent_while_down": unanswered,
        "kills": dict(kills),
        "tasks_taken_over": sum((task.recovery_attempts or 0) > 1 for task in finished.values()),
        "damage": dict(damage),
        "p50_ms": round(percentiles[49] * 1000, 1),
        "p99_ms": round(percentiles[98] * 1000, 1),
        "max_ms": round(max(latencies) * 1000, 1),
        "cores": os.cpu_count(),
        "load_average": round(load, 1),
        "seconds": round(time.monotonic() - started),
    }


def as_row(figures):
    row = {"name": figures["database"], **figures}
    del row["database"]
    kills, damage = row.pop("kills"), row.pop("damage")
    row |= {f"{victim}_kills": kills.get(victim, 0) for victim in ("server", "worker")}
    return row | damage | {"commit": find_commit()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("database", choices=("sqlite", "postgres"))
    parser.add_argument("--deliveries", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=3, help="with Postgres")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a CSV file with one row for each database")
    arguments = parser.parse_args()
    figures = measure(arguments.database, arguments.deliveries, arguments.workers, arguments.seed)
    print(json.dumps(figures, indent=1))
    if arguments.out:
        save_rows(arguments.out, [as_row(figures)], arguments.database)
    return int(any(figures["damage"].values()))


if __name__ == "__main__":
    raise SystemExit(main())
