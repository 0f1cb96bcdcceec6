"""The job database, folders and markers that f0ecc90's bot left."""

import contextlib
import json
import sqlite3
import time

import pytest

from kernelopt.bot.pipeline.storage import Storage
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.markers import Offer, Reply, Sticky
from kernelopt.engine.core import codec
from tests.support import fake_github, recorded
from tests.support.project import BOT, Project, bot_environment
from tests.support.servers import ROOT, wait_for
from tests.support.service import Server
from tests.support.standin import behaves

RELEASED = ROOT / "tests" / "released" / "bot"
STORED = json.loads((RELEASED / "github.json").read_text())
KINDS = {"settled": Sticky, "running": Sticky, "reply": Reply, "follow-up": Offer, "refresh": Offer}


@pytest.mark.parametrize("name", KINDS)
def test_each_marker_is_read_whole(name):
    line = STORED["markers"][name]
    written = json.loads(line[line.index("{") : line.rindex("}") + 1])

    assert written.items() <= codec.encode(markers.read(KINDS[name], line)).items()


def test_a_change_that_was_refused_is_still_known():
    stored = markers.read(Offer, STORED["markers"]["follow-up"])
    today = Offer.from_result(recorded.result())

    assert (today.paths, today.changes) == (stored.paths, stored.changes)


def test_a_repository_keeps_its_clone_cache_and_memory(tmp_path):
    storage = Storage(tmp_path)

    for use in (storage.clone, storage.cache, storage.tuning_cache):
        folder = use("writer/models")
        assert folder.name == STORED["folders"][folder.parent.name]


def test_the_waiting_job_runs_the_interrupted_one_resumes_and_the_finished_one_stays(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for role in ("AUTHOR", "COMMITTER"):  # so that the commits are those of the fixture
        monkeypatch.setenv(f"GIT_{role}_DATE", "2026-01-01T00:00:00Z")
    state = tmp_path / "state"
    half_finished = state / "gpu-0" / "runs" / STORED["folders"]["runs"]
    half_finished.mkdir(parents=True)
    (half_finished / "job.json").touch()
    with (
        fake_github.start(tmp_path / "github") as fake,
        contextlib.closing(sqlite3.connect(state / "jobs.sqlite", isolation_level=None)) as db,
    ):
        db.executescript((RELEASED / "jobs.sql").read_text())
        # Or the finished jobs would be purged for their age.
        db.execute("UPDATE workflow_status SET created_at = ?", [int(time.time() * 1000)])
        project = Project(fake, tmp_path, "models")
        project.start({".github/kernelopt.yml": STORED["config"]})
        finished = project.propose("finished")
        interrupted = project.propose("interrupted", files=behaves("hang"))
        waiting = project.propose("waiting", files=behaves("win"))
        repo = fake.repositories[project.repository]
        repo.create_comment(interrupted, BOT, f"{STORED['markers']['running']}\nRunning")
        fields = {"name": "kernelopt report", "head_sha": project.tip("interrupted")}
        check = repo.create_check(**fields, external_id=STORED["check"], status="in_progress")

        with Server(state, bot_environment(fake), "--sandbox", "none") as server:
            server.ready().deliver("pull_request", project.pull_event(finished), "finished")
            statuses = "SELECT status, count(*) FROM workflow_status GROUP BY status"
            wait_for(lambda: db.execute(statuses).fetchall() == [("SUCCESS", 7)], "the jobs")

        assert [len(project.follow_ups(n)) for n in (finished, interrupted, waiting)] == [0, 1, 1]
        assert (half_finished / "result.json").exists()
        assert check["status"] == "completed"
        assert "its report are in" in project.sticky(interrupted)
