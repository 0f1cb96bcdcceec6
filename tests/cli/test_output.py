"""`--verbose` shows kernelopt's own debug lines on stderr, and nothing else."""

import importlib
import json
import logging

import pytest

from kernelopt.cli import main

SECRET = "correct-horse-Battery-9"
COMMANDS = [
    *("optimize", "pr", "check", "verify a.py b.py", "bench . --out a.csv", "demo", "answer ."),
    *("action", "serve", "worker"),
]


@pytest.fixture(autouse=True)
def fresh_logging(monkeypatch):
    """Undo what a command does to the process's loggers."""
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    monkeypatch.delenv("RUNNER_DEBUG", raising=False)
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    monkeypatch.setattr(logging.root, "handlers", [])
    logger = logging.getLogger("kernelopt")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    yield
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def stderr_of(monkeypatch, capsys):
    def log_something(arguments):
        logging.getLogger("kernelopt.engine").debug("skipped %s\n::error::x", SECRET)
        logging.getLogger("a_library").debug("chatter")
        return 0

    def run(line):
        command = importlib.import_module(f"kernelopt.cli.{line.split()[0]}")
        monkeypatch.setattr(command, "run", log_something)
        assert main(line.split()) == 0
        out, err = capsys.readouterr()
        assert not out
        return err

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_debug_lines_are_redacted_and_appear_only_when_asked_for(stderr_of, command):
    assert not stderr_of(command)
    err = stderr_of(f"{command} --verbose")
    assert err.count("skipped [redacted]") == 1
    assert SECRET not in err and "chatter" not in err and "\n::" not in err


def test_the_service_keeps_its_json_format(stderr_of):
    assert json.loads(stderr_of("worker --verbose"))["level"] == "debug"


def test_the_action_follows_the_runners_debug_setting(stderr_of, monkeypatch):
    monkeypatch.setenv("RUNNER_DEBUG", "1")
    assert "skipped" in stderr_of("action")
    logging.getLogger("kernelopt").setLevel(logging.NOTSET)
    assert not stderr_of("demo")
