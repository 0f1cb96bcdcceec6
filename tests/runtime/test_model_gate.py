"""Gate 3 on checkouts that have replacements."""

import shutil
from contextlib import closing
from pathlib import PurePosixPath

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import ExamineModel, LoadPatched
from kernelopt.engine.core.types import Host, Target
from kernelopt.engine.gates import model
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.worker.inductor.patched import SHARED_CODE
from tests.support.cli import kernelopt

pytestmark = [pytest.mark.xdist_group("runtime"), pytest.mark.usefixtures("no_gpu")]

# Its later calls compile anew, as they do in a model that fills tables as it goes.
RECOMPILING = """
class Net(Net):
    calls = 0

    def forward(self, x, y):
        self.calls = min(self.calls + 1, 6)
        return super().forward(x, y), self.calls > 4
"""
# As in a command, a part has been compiled with the patch before gate 3 compiles the rest.
COMPILED_EARLIER = """
import contextlib

compiled = torch.compile(Net().eval())
part = torch.compiler.disable(lambda x, y: compiled(x, y))
with torch.no_grad(), {mode}:
    part(*build()[1])

class Net(torch.nn.Module):
    def forward(self, x, y):
        return part(x, y)
"""


def test_a_wrong_replacement_fails_even_if_the_baseline_recompiles(patched, tmp_path):
    root = shutil.copytree(patched["static"], tmp_path / "repo")
    [kernel] = root.glob("kernelopt_replacements/kernels/*mul*.py")
    kernel.write_text(kernel.read_text().replace("tl_math.cos", "tl_math.sin"))
    (root / "net.py").write_text((root / "net.py").read_text() + RECOMPILING)
    request = LoadPatched(str(root), Target("net", "net.py", factory="build"), str(root / FOLDER))
    clock = Clock(300, lambda _: None)
    with open_workspace(root, Host(), clock) as space, closing(Worker(space, "confirm")) as worker:
        launches, examination = worker.ask(request), worker.ask(ExamineModel(0, "model"))
    [entry] = folders.entries_in(Checkout(root), PurePosixPath(FOLDER))
    found = model.judge_patched(launches, [entry.name], examination)
    assert not [*root.rglob("__pycache__")]
    assert (found.status, found.rule) == ("failed", "rms"), found.reason


@pytest.mark.slow
def test_a_later_run_takes_the_committed_replacements_as_its_baseline(patched, tmp_path):
    """They are made wrong here, so that it shows whether the baseline ran them."""
    root = shutil.copytree(patched["static"], tmp_path / "repo")
    [kernel] = root.glob("kernelopt_replacements/kernels/*mul*.py")
    kernel.write_text(kernel.read_text().replace("tl_math.cos", "tl_math.sin"))
    _, result = kernelopt("optimize", f"{root}/net.py:build")
    assert "the baseline's output is so far from float64" in result["targets"][0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "misses"),
    [
        ("contextlib.nullcontext()", (SHARED_CODE,)),  # both arms launch the replacement
        ("torch.device('cpu')", ()),  # the baseline compiles the part again, so neither does
    ],
)
def test_only_launches_of_the_candidate_alone_count(patched, tmp_path, mode, misses):
    root = shutil.copytree(patched["static"], tmp_path / "repo")
    (root / "net.py").write_text((root / "net.py").read_text() + COMPILED_EARLIER.format(mode=mode))
    request = LoadPatched(str(root), Target("net", "net.py", factory="build"), str(root / FOLDER))
    clock = Clock(300, lambda _: None)
    with open_workspace(root, Host(), clock) as space, closing(Worker(space, "confirm")) as worker:
        launches = worker.ask(request)
    assert (launches.hits, launches.misses) == ({}, misses)
