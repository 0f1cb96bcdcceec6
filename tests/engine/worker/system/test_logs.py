"""A real worker's debug lines reach the engine's log, and only under `--verbose`."""

import contextlib
import logging
import uuid

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import Record
from kernelopt.engine.core.protocol import MeasureFootprints
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import client
from kernelopt.engine.processes.workspace import open_workspace

# The worker imports this, fails to find a model in it, and logs that it gave up.
MODEL = """
import logging, os, sys
logging.basicConfig(level=logging.DEBUG, stream=sys.stdout, format="the user's log: %(message)s")
logging.getLogger("theirs").debug("their line")
log = logging.getLogger("kernelopt.probe")
print("enabled:", log.isEnabledFor(logging.DEBUG))
"""


@pytest.fixture
def worker(tmp_path, no_gpu):
    with (
        open_workspace(tmp_path, Host(), Clock(300, print)) as workspace,
        contextlib.closing(client.Worker(workspace)) as worker,
    ):
        yield worker


def run(worker, folder, statements=""):
    file = folder / f"model_{uuid.uuid4().hex}.py"
    file.write_text(MODEL + statements)
    worker.ask(MeasureFootprints((str(file),)))


def messages(caplog, name):
    return [record.getMessage() for record in caplog.records if record.name == name]


@pytest.mark.slow
def test_debug_lines_are_relayed_redacted_and_bounded(worker, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "kernelopt")
    worker.start()
    monkeypatch.setenv("GITHUB_TOKEN", secret := uuid.uuid4().hex)  # only the engine knows it
    run(worker, tmp_path, rf"log.debug('100%s\n\x1b[0m {secret}'); log.debug('x ' * 9000)")
    short, long = messages(caplog, "kernelopt.probe")
    assert short.split() == ["100%s", "[0m", "[redacted]"]
    assert long.startswith("x x") and len(long) <= client.MAX_DEBUG_LINE_LENGTH
    assert any("AttributeError" in line for line in messages(caplog, "kernelopt"))
    assert worker.output().count("the user's log") == 1 and not messages(caplog, "theirs")

    caplog.clear()
    (tmp_path / "script.py").write_text(f"import torch\n{MODEL}log.debug('recorded')")
    worker.ask(Record(str(tmp_path), "python script.py", 600.0))
    assert messages(caplog, "kernelopt.probe") == ["recorded"]

    caplog.clear()
    with pytest.raises(client.WorkerFailed):
        run(worker, tmp_path, "log.debug('last words'); os._exit(1)")
    assert messages(caplog, "kernelopt.probe") == ["last words"]


def test_nothing_is_logged_without_verbose(worker, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kernelopt")
    run(worker, tmp_path, "log.debug('unseen')")
    assert "enabled: False" in worker.output() and "unseen" not in worker.output()
    assert not caplog.records


def test_a_flood_is_cut_off_and_a_half_written_line_waits(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "kernelopt")
    monkeypatch.setattr(client, "MAX_DEBUG_BYTES", 100)
    with (tmp_path / "debug").open("ab", 0) as writer, (tmp_path / "debug").open("rb") as reader:
        for piece in (b"forged line\nkernelopt.a ha", b"lf\n", b"kernelopt.b more\n" * 50, b"\n"):
            writer.write(piece)
            client._relay(reader)
    assert messages(caplog, "kernelopt.a") == ["half"]
    assert messages(caplog, "kernelopt.b") == ["more"] * 4
    assert len(caplog.records) == 6  # the last says that the rest is dropped
