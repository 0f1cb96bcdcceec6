"""Inductor writes other kernels for a GPU than for a CPU, and each release changes them."""

import ast
from types import SimpleNamespace

import pytest

from kernelopt.engine.codegen.parse_triton import parse_kernel
from kernelopt.engine.core.float64 import widen_plan
from kernelopt.engine.gates import allowlist
from kernelopt.engine.worker.inductor.plans import build_plan
from kernelopt.runtime.wrapper import Wrapper
from tests.engine.codegen.cuda_kernels.layers import CASES

pytestmark = pytest.mark.xdist_group("CUDA kernels")


def plan_for(window):
    """No autotuner has run, so the block sizes are made up."""
    signature = window.launches[0].kernel.meta["signature"]
    blocks = {name: 16 for name in signature if name.endswith("BLOCK")}
    config = SimpleNamespace(kwargs=blocks, num_warps=4, num_stages=1)
    autotuner = SimpleNamespace(launchers=[], configs=[config], inductor_meta={})
    return build_plan(window, [SimpleNamespace(__self__=autotuner)])


@pytest.mark.parametrize("case", CASES)
def test_each_kernel_is_allowed_widened_and_read(wrappers, case):
    source = (wrappers / f"{case}.py").read_text()
    plans = [plan_for(window) for window in Wrapper(source).windows(1)]
    assert len(plans) == source.count(".run(") > 0
    for plan in plans:
        allowlist.check_generated(ast.parse(plan.source))
        assert widen_plan(plan, ())
        if "tl.atomic_add" not in plan.source:  # max pooling's gradient may be a scatter
            assert parse_kernel(plan.source, plan.steps[0], "").stores
