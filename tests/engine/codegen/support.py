"""Makes small regions by hand, and finds schedules and choices by their recipe."""

from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers.reschedule import resize_for_interpreter
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.plan import (
    Argument,
    Buffer,
    LaunchPlan,
    Pointer,
    Region,
    Step,
    make_module,
)

SIZE = 4096


def region_of(*bodies, outputs=None):
    """Launch i reads `source`, which is p(i), and writes `target`, which is p(i + 1)."""
    functions, steps = [], []
    for at, body in enumerate(bodies):
        lines = ["xindex = tl.arange(0, 1)", "tmp = tl.load(source + (xindex), None)", *body]
        lines.append("tl.store(target + (xindex), tmp, None)")
        functions.append(
            "\n    ".join([f"@triton.jit\ndef kernelopt_k_{at}(source, target, xnumel):", *lines])
        )
        pointers = Argument("source", "*fp32", f"p{at}"), Argument("target", "*fp32", f"p{at + 1}")
        arguments = (*pointers, Argument("xnumel", "i32", str(SIZE)))
        steps.append(Step(f"kernelopt_k_{at}", arguments, {}, ("1", "1", "1"), {"num_warps": 4}))
    places, outputs = range(len(bodies) + 1), outputs or [len(bodies)]
    return Region(
        *("", "", (), tuple(step.kernel for step in steps)),
        baseline=LaunchPlan(make_module(functions), tuple(steps)),
        buffers=tuple(Buffer("float32", SIZE, at == 0, at > 0, at in outputs) for at in places),
        pointers=tuple(Pointer(at, 0, (SIZE,), (1,)) for at in places),
        starts=(0,),
        bytes_moved=0,
    )


def make_row_sum(length=49):
    """Return a region that sums the columns of a matrix, as Inductor would write it."""
    region = region_of([])
    kernel = f"""@triton.jit
def kernelopt_k_0(source, target, xnumel, r0_numel, XBLOCK: tl.constexpr):
    xnumel = {SIZE}
    r0_numel = {length}
    R0_BLOCK: tl.constexpr = 64
    rnumel = r0_numel
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    r0_index = tl.arange(0, R0_BLOCK)[None, :]
    r0_mask = r0_index < r0_numel
    x0 = xindex
    tmp0 = tl.load(source + (x0 + {SIZE}*r0_index), r0_mask, other=0.0)
    tmp1 = tl.full([1, 1], 0.5, tl.float32)
    tmp2 = tmp0 * tmp1
    tmp3 = tl.where(r0_mask, tl.broadcast_to(tmp2, [XBLOCK, R0_BLOCK]), 0)
    tmp4 = tl.sum(tmp3, 1)[:, None].to(tl.float32)
    tl.store(target + (x0), tmp4, None)
"""
    [step], (source, target) = region.baseline.steps, region.buffers
    step = replace(
        step,
        arguments=(*step.arguments, Argument("r0_numel", "i32", str(length))),
        constants={"XBLOCK": 8},
        grid=(f"cdiv({SIZE}, XBLOCK)", "1", "1"),
        tunable={"XBLOCK": SIZE},
    )
    buffers = replace(source, numel=SIZE * length), target
    return replace(region, baseline=LaunchPlan(make_module([kernel]), (step,)), buffers=buffers)


def has_recipe(found, rule, **parameters):
    """Return whether it came from that rule with those parameters. None stands for any rule."""
    return rule in (None, found.rule) and parameters.items() <= found.parameters.items()


def passing(net, region, rule, **parameters):
    """Return the rule's first plan for the region, which must pass gates 1 and 2."""
    found = [each for each in find_schedules(region) if has_recipe(each, rule, **parameters)]
    assert found, f"{rule} gave no new schedule. `--log-level=DEBUG` says why."
    plan = resize_for_interpreter(found[0].plans[0])
    verdict = net.try_plan(region, plan, rule=rule)
    assert verdict.passed, f"{verdict.reason}\n{plan.source}"
    return plan
