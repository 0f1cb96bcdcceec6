"""Applies some rules, traces the backward pass as Inductor would, and compares with float64."""

import traceback

import torch
from torch._dynamo.backends.debugging import aot_eager

from kernelopt.engine.worker.measure.oracle import use_float64
from kernelopt.runtime.graph.find import find_matches
from kernelopt.runtime.graph.splice import Splicer
from kernelopt.runtime.graph.writes import Writes


def differentiate(function, inputs, passes):
    """Return the outputs, and their gradients from each backward pass."""
    inputs = [it.detach().clone().requires_grad_(it.requires_grad) for it in inputs]
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    roots, leaves = ([it for it in each if it.requires_grad] for each in (outputs, inputs))
    upstream = [(torch.arange(it.numel()) % 5 - 1.5).view(it.shape).to(it) for it in roots]
    for _ in range(passes if roots else 0):
        outputs += torch.autograd.grad(roots, leaves, upstream, retain_graph=passes > 1)
    return outputs


def check(rules, function, *calls, form=0, dynamic=False):
    """Require the eager result, as close to float64 as that is. Return the forms that applied."""
    applied = []

    def rewrite(module, inputs):
        writes = Writes(module.graph)
        splicer = Splicer(module.graph, writes)
        for match in sorted(find_matches(writes, rules), key=lambda it: writes.order[it.output]):
            if splicer.splice(match, match.forms[form]):
                applied.append(match.forms[form].name)
        module.recompile()
        return aot_eager(module, inputs)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=rewrite, dynamic=dynamic, fullgraph=True)
    passes = 2 if dynamic is False else 1  # torch does not let a dynamic graph be retained
    for inputs in calls:
        wide = [it.double() if it.is_floating_point() else it for it in inputs]
        with use_float64():
            exact = differentiate(function, wide, passes)
        runs = (differentiate(it, inputs, passes) for it in (compiled, function))
        for found, eager, reference in zip(*runs, exact, strict=True):
            _compare(found.detach(), eager.detach(), reference.detach())
    return applied


def _compare(found, eager, reference):
    assert (found.dtype, found.shape) == (eager.dtype, eager.shape)
    if not found.is_floating_point():
        assert torch.equal(found, eager)
        return
    finite = eager.isfinite()
    torch.testing.assert_close(found[~finite], eager[~finite], equal_nan=True)
    error, allowed = ((it - reference)[finite].norm() for it in (found, eager))
    assert error <= 2 * allowed + 4 * torch.finfo(found.dtype).eps * reference[finite].norm()


def try_check(rules, function, *calls, **options):
    try:
        return check(rules, function, *calls, **options)
    except AssertionError:
        return traceback.format_exc()
