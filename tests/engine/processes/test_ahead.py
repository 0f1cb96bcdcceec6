"""Requests that a worker answers while the engine does something else."""

import contextlib

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import Describe, MeasureFootprints, Screen
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import open_workspace

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu")]


def test_a_reply_is_taken_over_and_a_failure_is_asked_again(tmp_path):
    host = Host(gpu_lock=str(tmp_path / "lock"))
    with (
        open_workspace(tmp_path, host, Clock(300, lambda _: None)) as workspace,
        contextlib.closing(Worker(workspace)) as worker,
        contextlib.closing(Worker(workspace)) as spare,
    ):
        spare.ask_ahead(MeasureFootprints(()))
        spare.close()  # long before it has started
        assert not spare.wait_until_idle()

        spare.ask_ahead(Describe())
        assert spare.wait_until_idle()
        worker.take_over(spare)
        assert worker.wait_until_idle() and not spare.wait_until_idle()
        assert worker.ask(Describe()).gpu is None

        worker.ask_ahead(request := Screen("no such region", None))
        assert not worker.wait_until_idle()
        with pytest.raises(WorkerFailed):
            worker.ask(request)
