"""What was verified against torch's attention says nothing of attention written by hand."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kernelopt.runtime.graph.attention import fused
from kernelopt.runtime.graph.attention.mask_terms import read_masked
from kernelopt.runtime.graph.writes import Writes


def test_attention_by_hand_has_another_guard_than_the_same_by_the_call():
    guards = []

    def note_guards(module, _):
        writes = Writes(module.graph)
        found = filter(None, (read_masked(writes, node) for node in module.graph.nodes))
        guards.extend(fused.build_match(it, []).guard for it in found)
        return module

    def attend(q, k, v, bias):
        return sdpa(q, k, v, bias, scale=0.25), (q @ k.mT * 0.25 + bias).softmax(-1) @ v

    torch.compile(attend, backend=note_guards)(*(torch.randn(2, 2, 16, 16) for _ in range(4)))
    assert len(guards) == len({*guards}) == 2
