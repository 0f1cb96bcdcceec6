"""`kernelopt pr` on the example repository, in the Triton interpreter."""

from pathlib import Path

from tests.support.cli import kernelopt
from tests.support.local_repo import LocalRepo

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton-kernels"


def test_a_changed_kernel_goes_through_recording_an_edit_and_gates_1_to_3(tmp_path, no_gpu):
    found = (*EXAMPLE.rglob("*.py"), *EXAMPLE.rglob("*.yml"))
    files = {str(file.relative_to(EXAMPLE)): file.read_text() for file in found}
    changed = files["ops/swiglu.py"].replace("grad * gate * sigmoid", "grad * (gate * sigmoid)")
    repo = LocalRepo(tmp_path / "repo")
    repo.change(files, {"ops/swiglu.py": changed})

    code, output = kernelopt("pr", "--repo", repo.path, "--base", "main")

    [target] = output["targets"]
    assert (code, target["name"]) == (0, "ops/swiglu.py:swiglu_backward_kernel")
    assert (target["kind"], target["outcome"]) == ("triton", "unmeasured")
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"]
    assert "every edit took effect" in target["gates"][2]["reason"]
    assert "SwiGLU.backward(bfloat16[2, 600]" in target["inputs"]
    assert output["branch"] is None and repo.git("status", "--porcelain", "--ignored") == ""
