"""The service's processes: how they start, stop, die and share a database."""

import contextlib
import os
import sqlite3
import subprocess
import sys

import pytest

from benchmarks import deliveries
from tests.support import postgres
from tests.support.project import BOT, bot_environment
from tests.support.servers import wait_for
from tests.support.service import Process, Server
from tests.support.standin import behaves


def published(project, number):
    wait_for(lambda: "its report are in #" in project.sticky(number), "the follow-up")
    return project.follow_ups(number)


def measuring(process):
    return process.logged("progress", text="still measuring")


@pytest.mark.parametrize(
    ("command", "environment", "cause"),
    [
        ("serve", {}, "KERNELOPT_WEBHOOK_SECRET"),
        ("worker", {}, "no GitHub credentials"),
        ("serve", {"KERNELOPT_WEBHOOK_SECRET": "s", "KERNELOPT_DATABASE_URL": "x:"}, "postgresql"),
    ],
)
def test_refuses_to_start(command, environment, cause):
    words = [sys.executable, "-m", "kernelopt", command]

    done = subprocess.run(words, env=os.environ | environment, capture_output=True, timeout=60)

    assert (done.returncode, cause in done.stderr.decode()) == (2, True)


def test_without_credentials_it_says_so_and_keeps_jobs_for_later(project, fake, tmp_path):
    number = project.propose()
    with Server(tmp_path / "state", {}) as server:
        assert "cannot run" in server.ready().health().json()["jobs"]
        assert "jobs cannot run" in server.logged(level="warning")[0]["event"]
        for _ in range(3):
            answer = server.deliver("pull_request", project.pull_event(number), "one-id")
            assert answer.status_code == 202
        server.kill()

        server.environment |= bot_environment(fake)
        server.start()

        assert len(published(project, number)) == 1
        wait_for(lambda: server.logged("finished", delivery="one-id", pull=number), "the log")
        assert not server.logged("no run")


def test_a_clean_shutdown_leaves_the_run_to_be_resumed(project, fake, tmp_path):
    number = project.propose(files=behaves("hang"))
    with Server(tmp_path / "state", bot_environment(fake)) as server:
        server.ready().deliver("pull_request", project.pull_event(number))
        wait_for(lambda: measuring(server), "the run")

        assert server.terminate() == 0
        assert not list((tmp_path / "state").glob("gpu-*/tmp/*"))
        server.start()

        assert len(published(project, number)) == 1
        assert any(line["text"].startswith("resuming") for line in server.logged("progress"))
        assert not server.logged(level="error")


def test_a_task_that_meets_an_outage_is_tried_again_and_old_ones_are_purged(
    project, fake, tmp_path
):
    number = project.propose()
    fake.fail("POST .*receive-pack", 503)
    with Server(tmp_path, bot_environment(fake)) as server:
        server.ready().deliver("pull_request", project.pull_event(number))
        assert len(published(project, number)) == 1
        assert server.logged("will retry")
        server.terminate()

        with contextlib.closing(
            sqlite3.connect(tmp_path / "jobs.sqlite", isolation_level=None)
        ) as db:
            db.execute("UPDATE workflow_status SET created_at = 0 WHERE queue_name = 'triage'")
            server.start()
            queues = "SELECT DISTINCT queue_name FROM workflow_status"
            wait_for(lambda: db.execute(queues).fetchall() == [("run",)], "the purge")


def test_a_long_rate_limit_waits_in_the_queue_and_a_refused_push_is_not_retried(
    project, fake, repo, tmp_path
):
    refused, limited = project.propose("refused"), project.propose("limited")
    hook = repo.refuse_pushes(f"GH013 for {fake.tokens[BOT]}")
    with Server(tmp_path / "state", bot_environment(fake)) as server:
        server.ready().deliver("pull_request", project.pull_event(refused))
        [failure] = wait_for(lambda: server.logged("not published"), "the refusal")
        hook.unlink()
        fake.fail("POST .*/pulls$", 403, "secondary rate limit", {"Retry-After": "3000"})
        server.deliver("pull_request", project.pull_event(limited))
        [retry] = wait_for(lambda: server.logged("will retry"), "the rate limit")

    assert (retry["pull"], retry["delay_s"]) == (limited, 3000)
    assert "GH013 for [redacted]" in failure["reason"]
    for number, cause in ((refused, "GH013"), (limited, "rate limit")):
        assert cause in project.sticky(number) and "```diff" in project.sticky(number)


@pytest.mark.slow
def test_on_postgres_a_dead_workers_job_moves_on_and_a_live_ones_does_not(project, fake, tmp_path):
    number = project.propose(files=behaves("hang"))
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(postgres.start())
        environment = bot_environment(fake) | {"KERNELOPT_DATABASE_URL": database.url}
        server = stack.enter_context(Server(tmp_path / "server", environment)).ready()
        first = stack.enter_context(Process(tmp_path / "gpu", environment, "worker"))
        server.deliver("pull_request", project.pull_event(number))
        wait_for(lambda: measuring(first), "the run")
        second = stack.enter_context(Process(tmp_path / "gpu", environment, "worker"))
        wait_for(lambda: second.logged("waiting for jobs"), "the second worker")

        database.down()
        wait_for(lambda: server.health().status_code == 503, "the outage to show")
        assert server.deliver("pull_request", project.pull_event(number)).status_code == 503
        database.up()
        server.ready()
        lines = len(measuring(first))
        wait_for(lambda: len(measuring(first)) > lines + 80, "two sweeps")
        assert not any(process.logged("took over") for process in (server, second))

        first.kill()

        assert len(published(project, number)) == 1
        assert not server.logged("progress")


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
@pytest.mark.slow
def test_a_small_run_of_the_kill_benchmark_does_no_damage(database):
    figures = deliveries.measure(database, deliveries=20, workers=2)

    assert figures["acknowledged"] == 20
    assert sum(figures["kills"].values()) > 0
    assert not any(figures["damage"].values()), figures
