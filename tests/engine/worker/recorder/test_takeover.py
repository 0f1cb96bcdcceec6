"""A command that was stopped at its model's call never gets control back."""

import os
import socket
from pathlib import Path

import pytest

from kernelopt.engine.core.types import Target
from kernelopt.engine.worker import server
from kernelopt.engine.worker.model import workload
from kernelopt.engine.worker.recorder.models import ModelCall
from kernelopt.engine.worker.recorder.takeover import Takeover
from kernelopt.engine.worker.recording import relay
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.recording.models import Order, RecordedModel


def hang_up(*_):
    raise ConnectionResetError


@pytest.mark.parametrize("serve", [hang_up, lambda *_: None])
def test_it_ends_as_a_failure_however_the_serving_ends(tmp_path, monkeypatch, serve):
    statuses, target = [], Target("f", "f.py")
    monkeypatch.setattr(os, "_exit", statuses.append)
    monkeypatch.setattr(server, "serve", serve)
    monkeypatch.setattr(workload, "STOPPED_COMMANDS", {})
    monkeypatch.chdir(tmp_path)  # a socket's path has a limit
    order = Order("serve", "python f.py", RecordedModel(target, (0,)), str(tmp_path))
    takeover = Takeover(tmp_path, Path(), order, lambda: None)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(relay.SOCKET)
        listener.listen()
        takeover.handle(ModelCall(target, 0, abs, {}, Arguments.capture((), {}), lambda: None))

    assert statuses == [1]
