"""The measurements that only a GPU run takes, with a given stopwatch."""

from pathlib import Path

import torch

from kernelopt.engine.evidence import Capture
from kernelopt.engine.types import Environment, Target
from kernelopt.engine.worker import costs, device
from kernelopt.engine.worker.cases import Case
from kernelopt.engine.worker.workload import Workload


def test_a_compiled_module_and_its_eager_form_are_both_timed(monkeypatch):
    def taking(ms):
        return lambda call: (call(), ms)[1]

    monkeypatch.setattr(device, "gpu_ms", taking(1.0))
    monkeypatch.setattr(device, "wall_ms", taking(3.0))
    monkeypatch.setattr(device, "flush_l2", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    module, cases = torch.nn.Linear(2, 2), [Case((torch.ones(2),), {})]
    compiled = torch.compile(module, backend="eager")
    workload = Workload(Path(), Target("net", "net.py"), None, module, cases, compiled=compiled)
    capture = Capture(Environment("", "", ""), "", "net.py", call_ms=2.0)
    paced = costs.with_pace(workload, capture)
    assert (paced.busy_ms, paced.eager_ms) == (1.0, 3.0)
