"""An improved kernel, from `kernelopt pr`'s branch to its follow-up. Only the gates are made up."""

import argparse
from pathlib import Path

from kernelopt import cli
from kernelopt.cli import pr
from kernelopt.engine.backends.handwritten.triton.render import render
from kernelopt.engine.core.plan import Step
from kernelopt.engine.core.recording import Call, Case, Edit, Launch, LaunchExpression
from kernelopt.engine.core.types import (
    GATES,
    CaseTiming,
    Environment,
    Replacement,
    Result,
    TargetResult,
    Verdict,
)
from kernelopt.engine.store.rundir import RunDirectory, patch_sha256
from tests.support.project import git

PATH = "ops/norm.py"
SOURCE = (Path(__file__).parents[3] / "examples" / "triton-kernels" / PATH).read_text()


def engine(job, directory, progress):
    [target] = job.targets
    site = LaunchExpression(0, (("x", "(torch.bfloat16, 8192, 4096)"),))
    launch = Launch(
        "triton", PATH, target.symbol, Step(target.symbol, (), {}, ("1",) * 3, {}), site
    )
    case = Case(Call("", PATH, "rms_norm", "bfloat16[8192, 4096]", 0, (launch,)), launch)
    edit = Edit("settings", "num_warps 8 (was 4)", {"num_warps": 8})
    made = Replacement(case.id, (target.symbol,), PATH, "settings", edit.description, 1, 1.2, 1.0)
    improved = TargetResult(
        *(target.name, target.path, target.kind, "improved", "1 edit passed all four gates"),
        replacements=(made,),
        gates=tuple(Verdict(gate, "passed", "") for gate in GATES),
        cases=(CaseTiming(str(case), 1.2, 1, 1.2, 1.1, 1.3, 0),),
    )
    patch = {
        PATH: render(SOURCE, {case: edit}, Environment("", "3.6.0", "", "NVIDIA H200")).encode()
    }
    result = Result((improved,), head_sha=job.head_sha, patch_sha256=patch_sha256(patch))
    directory.write_patch(patch)
    directory.write_result(result)
    return result


def test_an_edit_becomes_a_branch_and_a_follow_up(on_gitea, tmp_path, monkeypatch):
    on_gitea.push("main", {".github/kernelopt.yml": "targets:\n  - command: python bench.py\n"})
    head = on_gitea.push("topic", {PATH: SOURCE}, new=True)
    number, run = on_gitea.open_pull("topic"), RunDirectory(tmp_path / "run")
    parser = argparse.ArgumentParser()
    pr.configure(parser)
    flags = ["--repo", on_gitea.clone, "--base", "HEAD^", "--out", run.path]
    for name, value in on_gitea.bot_environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(pr.optimize, "run", engine)

    assert pr.run(parser.parse_args(map(str, flags))) == 0
    assert cli.main(["publish", str(run.path)]) == 0

    [follow_up] = on_gitea.follow_ups(number)
    assert on_gitea.patch_on(follow_up["head"]["ref"]) == (head, run.read_patch())
    local, published = (
        git(on_gitea.clone, "log", "-1", "--format=%T %P %B", ref)
        for ref in (f"kernelopt/{head[:12]}", "HEAD")
    )
    assert local == published
    assert "1.20x faster than before: 1 kernel improved" in published
    assert "| Baseline | Edited | Kernel speedup |" in follow_up["body"]
    words = f"{published} {follow_up['body']} {on_gitea.sticky(number)}".lower()
    assert "torch.compile" not in words and "replacement" not in words
