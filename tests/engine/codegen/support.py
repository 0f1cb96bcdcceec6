"""Makes small regions by hand, and finds schedules and choices by their recipe."""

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
        functions.append("\n    ".join([f"def k_{at}(source, target, xnumel):", *lines]))
        pointers = Argument("source", "*fp32", f"p{at}"), Argument("target", "*fp32", f"p{at + 1}")
        arguments = (*pointers, Argument("xnumel", "i32", str(SIZE)))
        steps.append(Step(f"k_{at}", arguments, {}, ("1", "1", "1"), {}))
    places, outputs = range(len(bodies) + 1), outputs or [len(bodies)]
    return Region(
        *("", "", (), tuple(step.kernel for step in steps)),
        baseline=LaunchPlan(make_module(functions), tuple(steps)),
        buffers=tuple(Buffer("float32", SIZE, at == 0, at > 0, at in outputs) for at in places),
        pointers=tuple(Pointer(at, 0, (SIZE,), (1,)) for at in places),
        starts=(0,),
        bytes_moved=0,
    )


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
