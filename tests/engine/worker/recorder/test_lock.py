"""Every run of a command holds a shared GPU's lock while its model runs, and at no other time."""

import contextlib
import fcntl
import shutil
import socket
from pathlib import Path

import pytest

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import Rehearse
from kernelopt.engine.core.protocol import ACQUIRE_GPU_LOCK, CaptureModel
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.worker.recorder import lock as command_lock
from kernelopt.engine.worker.system import cores, device
from kernelopt.engine.worker.system.gpu_lock import GpuLock

PRETEND_GPU = Path(__file__).parents[3] / "support" / "pretend_gpu.py"
SCRIPT = """
import fcntl, sys, pretend_gpu, torch

def note(when):
    with open(sys.argv[1], "ab") as lock, open(sys.argv[2], "a") as notes:
        for access, operation in (("alone", fcntl.LOCK_SH), ("shared", fcntl.LOCK_EX)):
            try:
                fcntl.flock(lock, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                return notes.write(f"{when}:{access} ")

def backend(graph, inputs):
    __import__("time").sleep(0.5)  # a release is not waited for
    note("compiling")
    return graph

note("starting")
torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
note("between")
model = torch.compile(torch.nn.Identity())
for _ in range(2):
    model(torch.ones(1))
    note("stepping")
"""


def test_a_tuner_in_a_command_asks_for_the_gpu_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "wait_for_quiet", device.wait_for_quiet)
    monkeypatch.setattr(cores, "move_threads", lambda to_reserved: None)
    monkeypatch.setattr(GpuLock, "release_while_compiling", lambda self: None)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("atexit.register", lambda call: None)
    monkeypatch.setenv(command_lock.SOCKET_VARIABLE, "s")
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
        listener.listen()
        with command_lock._connect.__wrapped__()._stream, listener.accept()[0] as relay:
            relay.sendall(b"\n")
            device.wait_for_quiet()
            assert relay.recv(100, socket.MSG_DONTWAIT) == ACQUIRE_GPU_LOCK


@pytest.mark.slow
def test_recording_takeover_and_rehearsal_hold_it_only_once_they_run_a_model(no_gpu, tmp_path):
    root, lock, notes = tmp_path / "project", tmp_path / "lock", tmp_path / "notes"
    root.mkdir()
    shutil.copy(PRETEND_GPU, root)
    (root / "run.py").write_text(SCRIPT)

    def take_notes():
        with lock.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it is free between requests
        held = notes.read_text().split()
        notes.unlink()
        return held

    host, clock = Host(gpu_lock=str(lock)), Clock(600, lambda _: None)
    with open_workspace(root, host, clock) as workspace, Commands(workspace) as commands:
        _, target = commands.recording(f"python run.py {lock} {notes}").models
        assert take_notes() == ["between:shared", "stepping:shared", "stepping:shared"]
        commands.pool.runner.ask(Rehearse(str(root), target))
        assert take_notes() == ["between:shared", "stepping:shared", "stepping:alone"]
        with contextlib.closing(Worker(workspace)) as worker:
            worker.ask(CaptureModel(str(root), target))
            assert take_notes() == ["between:shared"]
