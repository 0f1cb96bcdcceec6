import os
import threading

import pytest

from kernelopt.bot.pipeline.storage import Storage

MB = 10**6


def fill(folder, megabytes, used_at):
    (folder / "data").write_bytes(os.urandom(megabytes * MB))
    os.utime(folder, (used_at, used_at))
    return folder


def test_the_least_recently_used_goes_first(tmp_path):
    storage = Storage(tmp_path, limit_gb=0.0035)

    with storage.claim(print):
        folders = [
            fill(storage.run("old"), 1, used_at=1),
            fill(storage.cache("a/old"), 1, used_at=2),
            fill(storage.clone("a/new"), 1, used_at=3),
            fill(storage.cache("a/new"), 1, used_at=4),
            fill(storage.run("new"), 1, used_at=5),
        ]

    assert [folder.exists() for folder in folders] == [False, False, True, True, True]


def test_the_last_run_stays_even_when_it_is_too_large(tmp_path):
    storage = Storage(tmp_path, limit_gb=0.001)

    with storage.claim(print):
        run, cache = fill(storage.run("a"), 2, used_at=1), fill(storage.cache("a/b"), 1, used_at=2)

    assert (run.exists(), cache.exists()) == (True, False)


def test_what_a_killed_job_left_is_cleared_without_following_links(tmp_path):
    storage = Storage(tmp_path / "storage")
    (tmp_path / "precious").write_text("mine")
    (storage.scratch / "checkout").mkdir()
    (storage.scratch / "link").symlink_to(tmp_path)

    with storage.claim(print):
        assert not list(storage.scratch.iterdir())
    assert (tmp_path / "precious").exists()


@pytest.mark.parametrize(("other_gpu", "must_wait"), [("0,1", True), ("1", False)])
def test_one_job_at_a_time_on_each_gpu(tmp_path, monkeypatch, other_gpu, must_wait):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    first = Storage(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", other_gpu)
    second, started = Storage(tmp_path), threading.Event()

    def job():
        with second.claim(print):
            started.set()

    with first.claim(print):
        threading.Thread(target=job).start()
        assert started.wait(0.5 if must_wait else 10) != must_wait
    assert started.wait(10)


def test_a_lock_that_a_killed_git_left_does_not_stop_the_next_job(project, bot):
    number = project.propose()
    bot.sees(number)
    (bot.storage.clone(project.repository) / "refs/kernelopt/head.lock").touch()

    project.push("topic")

    assert bot.sees(number, "synchronize").outputs["outcome"] == "improved"
