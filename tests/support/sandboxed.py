"""Runs a short script the way that the engine runs a worker."""

import time

import pytest

from kernelopt.engine.processes import sandbox
from kernelopt.engine.processes.sandbox import bubblewrap, landlock

needs_bubblewrap = pytest.mark.skipif(bool(bubblewrap.problem()), reason=str(bubblewrap.problem()))
needs_landlock = pytest.mark.skipif(bool(landlock.problem()), reason=str(landlock.problem()))


class Script:
    def __init__(self, folder):
        self.checkout, self.scratch, self.log = (folder / n for n in ("repo", "scratch", "log"))
        self.data = self.withheld = ()
        self.checkout.mkdir()
        self.scratch.mkdir()

    def start(self, host, code, wrapper=()):
        (self.checkout / "script.py").write_text(code)
        command = sandbox.Command(
            arguments=("script.py",),
            env={"SCRATCH": str(self.scratch)},
            cwd=self.checkout,
            readable=(self.checkout,),
            writable=(self.scratch,),
            log=self.log,
            wrapper=wrapper,
            data=self.data,
            withheld=self.withheld,
        )
        return sandbox.start(host, command)

    def run(self, host, code, timeout_s=60, wrapper=()):
        """The exit status and the output."""
        process = self.start(host, code, wrapper)
        try:
            wait_until(lambda: process.poll() is not None, timeout_s)
            return process.poll(), self.log.read_text()
        finally:
            process.kill()


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
