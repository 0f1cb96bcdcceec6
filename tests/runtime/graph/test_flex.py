"""The FlexAttention form gives SDPA's outputs, at any length and in empty rows."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kernelopt.runtime.graph.attention import flex
from kernelopt.runtime.graph.rules import masked_attention
from tests.runtime.graph.rewriting import Rewritten


def attend(x, keep):
    at = torch.arange(x.shape[2], device=x.device)
    shared = x[:, :1].repeat_interleave(2, 1)
    return sdpa(x, shared, shared, keep[:, None, None] & (at[:, None] >= at), scale=0.02)


def test_a_block_is_listed_as_partial_or_clear_and_a_hidden_one_not_at_all():
    keep = torch.ones(1, 1, 300, 300, dtype=torch.bool).tril()
    keep[..., 290, 0] = False
    partial, clear = flex._classify_blocks(keep)[:, 0, 0].int().tolist()
    assert partial == [[1, 0, 0], [0, 1, 0], [1, 1, 1]]
    assert clear == [[0, 0, 0], [1, 0, 0], [0, 0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_dynamic_graph_serves_wide_heads(device, monkeypatch):
    if device == "cpu":  # where torch's reference stands in for the kernel
        monkeypatch.setattr(masked_attention, "_suits_flex", lambda _: True)
    rewriter = Rewritten(attend, rules=["masked-attention"])
    after = torch._dynamo.lookup_backend("aot_eager" if device == "cpu" else "inductor")
    compiled = torch.compile(attend, backend=lambda *it: after(rewriter.rewrite(*it), it[1]))
    for length in (150, 300):
        x = torch.randn(3, 2, length, 256, dtype=torch.half, device=device)
        keep = torch.arange(length, device=device) >= torch.tensor([[0], [9], [140]]).to(device)
        torch._dynamo.maybe_mark_dynamic(x, 2)
        torch._dynamo.maybe_mark_dynamic(keep, 1)
        torch.testing.assert_close(compiled(x, keep), attend(x, keep), atol=0.02, rtol=0.02)
    assert rewriter.found == [("masked", None, 2)]
