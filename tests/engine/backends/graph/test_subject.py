"""The agents on a rewrite's own kernel, through real workers and a scripted LLM."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from kernelopt.engine import check
from kernelopt.engine.backends.graph.backend import GraphBackend
from kernelopt.engine.backends.graph.drafts import read_choice
from kernelopt.engine.backends.graph.site import MatchSite
from kernelopt.engine.backends.graph.subject import MatchSubject
from kernelopt.engine.config import Config
from kernelopt.engine.core.types import AgentSettings, Host, Settings
from kernelopt.engine.pipeline import Pipeline
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout
from tests.support.cli import SOURCE
from tests.support.engine import captured_source
from tests.support.fake_llm import FakeLLM, draft

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_gpu"),
    pytest.mark.xdist_group("stand-ins"),
]

# Its queries, keys and values are slices of one tensor, and its mask is expanded.
MODEL = """import torch

class Net(torch.nn.Module):
    def forward(self, qkv, keep):
        q, k, v = qkv.unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
        mask = keep[:, None, None].expand(-1, 1, 96, 96)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

def build():
    return Net(), (torch.randn(1, 96, 48).half(), torch.arange(96)[None] < 50)
"""
FOLDER = PurePosixPath("kernelopt_replacements")
STORE = "    tl.store(out, acc * (1 / total)[:, None], (places < queries) & in_head)"


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


@pytest.fixture(scope="module")
def subject(net):
    [match] = [match for match in net.capture.matches if match.rule == "masked-attention"]
    return MatchSubject(MatchSite(match, net.capture), net.evaluator, [])


def test_they_get_the_largest_launch_with_the_models_strides(subject):
    task = subject.task()
    assert "def attend_spans" in task.code and "def _sweep" in task.helpers
    assert "scan_mask" not in task.code + task.helpers
    assert "key_row=48" in task.contract and "mask_row=0" in task.contract


@pytest.mark.parametrize(
    ("old", "new", "gate", "rule"),
    [
        ("    acc, _, total", "    open('x')\n    acc, _, total", "static", "allowlist"),
        ("    query,\n    key,", "    key,\n    query,", "static", "contract"),
        ("configure(", "configure(keys=32, ", "static", "contract"),
        ("configure(", "configure(enable_fp_fusion=0, ", "static", "contract"),
        # The match has fp16 tensors, and the rule's kernel computes in fp32.
        ("(1 / total)", "(1 / (total.to(tl.float16) + 0.001))", "static", "precision"),
        (STORE, f"{STORE}\n    tl.store(spans, 7)", "correctness", "mutation"),
        (STORE, f"{STORE}\n    tl.store(out + 16, acc)", "correctness", "bounds"),
    ],
)
def test_a_faulty_draft_is_refused(subject, old, new, gate, rule):
    code = subject.task().code
    assert old in code
    candidate = subject.build(code.replace(old, new), "")
    [trial] = subject.screen([candidate])
    assert (trial.verdict.name, trial.verdict.rule) == (gate, rule), trial.verdict


def test_a_draft_that_is_wrong_only_under_another_kind_of_padding_is_refused(subject):
    """It drops the masked keys before the clear ones. No recorded or random mask has any."""
    old, new = (
        "(start, clear_start, clear_stop, stop)",
        "(clear_start, clear_start, clear_stop, stop)",
    )
    candidate = subject.build(subject.task().code.replace(old, new), "")
    assert subject.screen([candidate])[0].verdict is None
    verdict = subject.examine(candidate)
    assert (verdict.status, verdict.rule) == ("failed", "rms") and "banded" in verdict.reason


def test_a_draft_can_be_launched_bare_after_the_forms_other_kernel(net, subject):
    candidate = subject.build("configure(num_warps=8)", "")
    request = subject._site.bare_request(candidate)
    assert [it.step.kernel for it in request.launches] == ["scan_mask", "kernelopt_attend_spans"]
    assert net.pool.runner.ask(request) is None


USER = """import json, sys, torch
from kernelopt.engine.worker.system import interpreter

interpreter.install()
sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("kernelopt")))
import net, kernelopt_replacements

compiled, (qkv, keep) = torch.compile(net.Net(), dynamic=False), net.build()[1]
for inputs in [(qkv, keep), (qkv.repeat(1, 1, 2)[..., :48], keep)]:  # the same sizes
    torch.testing.assert_close(compiled(*inputs), net.Net()(*inputs), atol=2e-3, rtol=2e-3)
print(json.dumps(kernelopt_replacements.status()["replacements"]))
"""


@pytest.fixture(scope="module")
def shipped(net, subject):
    """The checkout with a draft that knows its sizes, after a pause and gates 1 to 3."""
    llm, context = FakeLLM(), net.evaluator.context
    llm.script["executor"] = [draft(subject.task().code.replace("queries - 1)", "95)"))]
    settings = Settings(llm="any", agents=AgentSettings(exchange=True))
    shared = (net.workspace, settings, context.journal, net.target, Checkout(net.workspace.root))
    while True:
        backend = GraphBackend(*shared, net.pool, net.capture, [subject._site.match], 1.0)
        pipeline = Pipeline(backend)
        if (result := pipeline.run().result).outcome != "paused":
            break
        for request in net.workspace.private.glob("exchange/*.request.json"):
            if not (reply := request.with_name(request.name.replace("request", "reply"))).exists():
                reply.write_text(json.dumps(llm.answer(json.loads(request.read_text()))))
    assert [it.candidate.recipe.proposer for it in pipeline.passed] == ["agents"], result
    return backend.stage(pipeline.passed).checkout


def test_plain_torch_compile_runs_their_kernel_only_for_the_verified_strides(shipped, tmp_path):
    root = shipped.lay_out(tmp_path / "checkout", ["net.py"])
    env = os.environ | {"PYTHONPATH": str(SOURCE), "TRITON_INTERPRET": "1"}
    [status] = json.loads(subprocess.check_output([sys.executable, "-c", USER], cwd=root, env=env))
    assert (status["launches"], status["fallbacks"]) == (1, 1)


def test_a_check_gates_the_file_that_the_folder_holds(net, subject, shipped):
    [entry] = folders.rewrites_in(shipped, FOLDER)
    path, match = str(FOLDER / entry.stand_in.file), subject._site.match

    def screen(checkout, entry):
        site, form = read_choice(net.evaluator, checkout, FOLDER, net.capture, entry, match)
        [(_, trial)] = net.evaluator.screen(site, [form])
        return trial.verdict and trial.verdict.rule

    assert screen(shipped, entry) is None
    assert screen(shipped.patched({path: shipped.read(path) + b"import os"}), entry) == "allowlist"
    assert screen(shipped, replace(entry, stand_in=replace(entry.stand_in, guard=""))) == "contract"


def test_its_file_stays_with_its_entry_and_goes_with_it(shipped):
    [entry] = folders.rewrites_in(shipped, FOLDER)
    path = str(FOLDER / entry.stand_in.file)
    assert folders.renew(shipped, FOLDER, [entry], {}).read(path)
    assert folders.set_records(shipped, FOLDER, [])[path] is None
    missing = folders.find_missing_kernels(shipped.patched({path: None}), FOLDER, entry)
    assert missing == [entry.stand_in.file]


def test_without_its_file_a_refresh_starts_from_the_stock_graph(shipped, tmp_path):
    [entry] = folders.rewrites_in(shipped, FOLDER)
    damaged = shipped.patched({str(FOLDER / entry.stand_in.file): None})
    root = damaged.lay_out(tmp_path / "checkout", ["net.py"])
    [checked] = check.run(root, Config(), Host(), lambda _: None).targets
    assert entry.stand_in.file in checked.reason and checked.stale.failed_a_gate
