"""What a form makes of its shared inputs alone is left out of its later calls."""

import torch
from torch import fx

from kernelopt.engine.worker.graph.preparation import prepare_once


def test_only_the_rest_is_compiled_and_run_again():
    def form(scores, mask):
        top = mask.amax()
        return (scores + (mask - top)) * top

    compiled = []
    rest = prepare_once(
        fx.symbolic_trace(form), [False, True], lambda it: compiled.append(it) or it
    )
    scores, mask = torch.randn(2, 3)
    assert torch.equal(rest(scores, mask), form(scores, mask))
    assert torch.equal(rest(-scores, 2 * mask), form(-scores, mask))
    assert sum(node.op.startswith("call") for node in compiled[0].graph.nodes) == 2


def test_a_view_is_no_preparation():
    form = fx.symbolic_trace(lambda scores, mask: scores + mask[None])
    assert prepare_once(form, [False, True], None) is None
