"""`kernelopt pr` on the example repository, in the Triton interpreter."""

from pathlib import Path

import pytest

from tests.support import interpreters
from tests.support.cli import kernelopt
from tests.support.local_repo import LocalRepo

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kernel pull request")]

EXAMPLE = Path(__file__).parents[4] / "examples" / "triton-kernels"


@pytest.fixture(scope="module")
def run(tmp_path_factory, no_gpu):
    """It changes a Triton kernel and adds a Helion one, where Helion is not installed."""
    folder = tmp_path_factory.mktemp("pr")
    found = (*EXAMPLE.rglob("*.py"), *EXAMPLE.rglob("*.yml"))
    files = {str(file.relative_to(EXAMPLE)): file.read_text() for file in found}
    changed = files["ops/swiglu.py"].replace("grad * gate * sigmoid", "grad * (gate * sigmoid)")
    repo = LocalRepo(folder / "repo")
    added = "import helion\n@helion.kernel\ndef copy(x):\n    return x\n"
    repo.change(files, {"ops/swiglu.py": changed, "ops/added.py": added})
    python = interpreters.without("helion", folder / "python")
    words = ("--base", "main", "--python", python, "--no-compare")
    return repo, *kernelopt("pr", "--repo", repo.path, *words)


def test_without_helion_its_target_says_what_to_install(run):
    target = run[2]["targets"][0]
    assert (target["name"], target["outcome"]) == ("ops/added.py:copy", "skipped")
    assert "pip install 'helion" in target["reason"]


def test_a_changed_kernel_goes_through_recording_an_edit_and_gates_1_to_3(run):
    repo, code, output = run
    [_, target] = output["targets"]
    assert (code, target["name"]) == (0, "ops/swiglu.py:swiglu_backward_kernel")
    assert (target["kind"], target["outcome"]) == ("triton", "unmeasured")
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"]
    assert "every edit took effect" in target["gates"][2]["reason"]
    assert "SwiGLU.backward(bfloat16[2, 600]" in target["inputs"]
    assert output["branch"] is None and repo.git("status", "--porcelain", "--ignored") == ""
