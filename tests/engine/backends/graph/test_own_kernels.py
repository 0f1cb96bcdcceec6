"""A form's own kernels meet gates 1 and 2, forward and backward."""

import pytest

from kernelopt.engine.backends.graph.site import MatchSite
from kernelopt.engine.core.types import Target
from tests.support.engine import captured

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("forms")]

KERNELS = """import triton
import triton.language as tl

@triton.jit
def triple_block(x, out, count, FAULT: tl.constexpr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    values = 3 * tl.load(x + at, at < count)
    if FAULT == "rounds":
        values = values.to(tl.float16)
    if FAULT == "races":
        at = tl.arange(0, 512)
    tl.store(out + at, values, at < count + (FAULT == "overruns") - (FAULT == "skips"))
"""

RULE = """from torch import Tensor
from tripling_kernels import triple_block
from ..match import Form, Match
from ..nodes import name_of
from ..operators import operator

def allocate(x, forward, backward):
    return x.new_empty(x.shape)

def differentiate(ctx, gradient):
    return triple(gradient, ctx.fault, ""), None, None

def keep(ctx, inputs, output):
    ctx.fault = inputs[2]

@operator(allocate, differentiate, keep)
def triple(x: Tensor, forward: str, backward: str) -> Tensor:
    out = allocate(x, forward, backward)
    triple_block[(2,)](x.contiguous(), out, x.numel(), FAULT=forward)
    return out

def match(writes, node):
    if name_of(node) != "mul":
        return None
    names = ["/", "rounds/", "/rounds", "races/", "overruns/", "/overruns", "skips/"]
    forms = [Form(it, "", lambda x, it=it: triple(x, *it.split("/"))) for it in names]
    return Match(node, [node], node.args[:1], forms, [])
"""

MODEL = """import os, torch
from kernelopt.engine.worker.graph import tap

tap.rules.__path__.append(os.path.dirname(__file__))
tap.RULES.append("tripling")

class Net(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 3).sum()

def build():
    return Net(4, 30), (torch.randn(20, 4),)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    for name, text in {"net": MODEL, "tripling": RULE, "tripling_kernels": KERNELS}.items():
        (root / f"{name}.py").write_text(text)
    with captured(root, Target("net", "net.py", factory="build", train=True)) as found:
        yield found


def find(net, name):
    [match] = [match for match in net.capture.matches if match.rule == "tripling"]
    return MatchSite(match, net.capture), next(it for it in match.forms if it.name == name)


def test_a_right_kernel_passes_and_can_be_launched_bare(net):
    site, form = find(net, "/")
    assert net.evaluator.prove(site, form)
    assert site.needs_sanitizer(form)
    assert net.pool.runner.ask(site.bare_request(form)) is None


@pytest.mark.parametrize(
    ("name", "gate", "rule"),
    [
        ("rounds/", "static", "precision"),
        ("/rounds", "static", "precision"),
        ("races/", "static", "race"),
        ("overruns/", "correctness", "bounds"),
        ("/overruns", "correctness", "bounds"),
        ("skips/", "correctness", "screen"),
    ],
)
def test_a_faulty_kernel_is_refused(net, name, gate, rule):
    site, form = find(net, name)
    [(_, trial)] = net.evaluator.screen(site, [form])
    verdict = trial.verdict or net.evaluator.examine(site, form).verdict
    assert (verdict.name, verdict.status, verdict.rule) == (gate, "failed", rule), verdict
