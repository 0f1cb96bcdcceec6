"""One side's model, loaded as production would."""

from contextlib import closing

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.comparison_protocol import LoadSide
from kernelopt.engine.core.types import Host, Target
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace

MODEL = """\
import torch

torch._dynamo.config.recompile_limit = 64

class Net(torch.nn.Module):
    def forward(self, x, name):
        assert torch.compiler.is_compiling()
        return x.view(len(name), -1)

def build():
    return Net(), [(torch.ones(4), "a" + letter) for letter in "abcdefghij"]
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_a_model_stays_compiled_up_to_the_limit_that_its_own_file_sets(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    root, clock = tmp_path.resolve(), Clock(300, lambda _: None)

    with open_workspace(root, Host(), clock) as space, closing(Worker(space)) as worker:
        side = worker.ask(LoadSide(str(root), Target("net", "net.py", factory="build")))

    assert [event.kind for event in side.events] == ["recompile"] * 9
