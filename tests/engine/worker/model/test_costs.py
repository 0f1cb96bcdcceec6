"""What a call costs, with a given stopwatch, and what must not change that."""

from pathlib import Path

import pytest
import torch
from torch.jit._trace import trace  # torch 2.16 no longer exports it

from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Environment, Target
from kernelopt.engine.worker.model import costs
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device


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
    paced = costs.add_capture_costs(workload, capture)
    assert (paced.busy_ms, paced.eager_ms) == (1.0, 3.0)


def test_the_float64_reference_leaves_what_dynamos_quick_guards_watch():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    cases = [Case((torch.ones(3, 2),), {})]
    bench = ModelPair(Workload(Path(), Target("net", "net.py"), None, module, cases))

    def tags():
        held = [
            d for each in module.modules() for d in (vars(each), each._parameters, each._buffers)
        ]
        return [(id(each), torch._C._dynamo.guards.dict_version(each)) for each in held]

    before = tags()
    assert bench.reference([])["output"].dtype == torch.float64
    assert tags() == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_layer_has_a_float64_reference_too():
    module = torch.nn.Sequential(trace(torch.nn.GELU(), torch.ones(2)))
    cases = [Case((torch.ones(2),), {})]
    bench = ModelPair(Workload(Path(), Target("net", "net.py"), None, module, cases))
    assert bench.reference([])["output"].dtype == torch.float64
