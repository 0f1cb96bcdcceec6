"""The agents through `kernelopt action`: the real engine, gates and client."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import fake_llm
from tests.support.bot import Bot
from tests.support.cli import SEEDED, SOURCE
from tests.support.fake_llm import KEY, draft, error
from tests.support.local_repo import CONFIG
from tests.support.project import Project

MODEL = """\
import os
import torch

assert "OPENAI_API_KEY" not in os.environ

class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()

def get_inputs():
    return [torch.randn(100)]

def get_init_inputs():
    return []
"""
RIGHT = """\
@triton.jit
def relu(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < 100)
    tl.store(y + i, tl.where(value < 0, 0, value), i < 100)

def launch(p0, p1):
    BLOCK = tune(64, 32)
    relu[(cdiv(100, BLOCK),)](p0, p1, BLOCK)
"""
DROPS_NAN = RIGHT.replace("value < 0, 0, value", "value > 0, value, 0")


@pytest.mark.slow
def test_a_draft_that_imports_os_and_a_wrong_one_are_repaired(fake, tmp_path, monkeypatch, no_gpu):
    project = Project(fake, tmp_path).start({CONFIG: "llm: {model: small}\n"})
    project.push("topic", {"net.py": MODEL}, new=True)
    number, bot, planted = project.open_pull("topic"), Bot(project, tmp_path), tmp_path / "planted"
    imports_os = f"import os\nos.mkdir({str(planted)!r})\n{RIGHT}"
    with fake_llm.start(monkeypatch) as llm:
        llm.script["planner"] = [error(429, "slow down"), error(500, "oops")]
        llm.script["executor"] = [draft(imports_os), draft(DROPS_NAN, "@octocat"), draft(RIGHT)]
        event = bot.runner_environment("pull_request", project.pull_event(number))
        done = subprocess.run(
            [sys.executable, *SEEDED, "action"],
            env=os.environ | event | {"PYTHONPATH": str(SOURCE)},
            capture_output=True,
            text=True,
        )
    step = bot.step(done.returncode)

    assert (step.exit_code, step.outputs["outcome"]) == (0, "unmeasured"), done.stderr
    _, after_import, after_nan = llm.asked("executor")
    assert "the static gate: allowlist" in after_import and not planted.exists()
    assert "the correctness gate: non-finite" in after_nan
    assert "registers a thread" in llm.asked("profiler")[0]
    run = Path(step.outputs["run-directory"])
    [target] = json.loads((run / "result.json").read_text())["targets"]
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"]
    assert target["agents"]["stop_causes"] == ["no-gpu"] and not project.follow_ups(number)
    assert "small, 3 drafts in 1 round, 7 requests, 7,000 tokens" in step.summary
    assert "octocat" in step.summary and "@octocat" not in step.summary
    kept = [file.read_text() for file in run.rglob("*") if file.is_file()]
    shown = [done.stdout, done.stderr, step.summary, project.bot_comments(number), llm.bodies]
    assert llm.keys == {KEY} and KEY not in repr([kept, shown])
