"""Each rule matches its operations however they are spelled, and no near miss."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.runtime.graph.rewriting import Rewritten

LOWEST = torch.finfo(torch.float32).min
CAUSAL, GROUPED = [("causal", "causal", 1)], [("grouped", "unmasked", 2)]


def draw(queries=6, keys=6, heads=4, **options):
    torch.manual_seed(0)
    shapes = (2, 4, queries, 8), (2, heads, keys, 8), (2, heads, keys, 8)
    return [torch.randn(shape, **options) for shape in shapes]


def check(function, found, *calls, **options):
    rewritten = Rewritten(function, **options)
    for inputs in calls or [draw()]:
        copies = [tensor.clone() for tensor in inputs]
        torch.testing.assert_close(rewritten(*inputs), function(*copies), equal_nan=True)
        torch.testing.assert_close(inputs, copies, equal_nan=True)
    assert rewritten.found == found
    return rewritten


def ones(n, m):
    return torch.ones(n, m, dtype=torch.bool)


def distance(n, m):
    return torch.arange(n)[:, None] - torch.arange(m).unsqueeze(0)


def filled_in_place(n, m):
    mask = torch.zeros(n, m)
    mask.masked_fill_(ones(n, m).tril().logical_not(), -math.inf)
    return mask


def but_for_one_element(n, m):
    mask = ones(n, m).tril()
    mask[3, 1] = False
    return mask


def changed_through_a_view(n, m):
    mask = ones(n, m).tril()
    mask[1].logical_not_()
    return mask


MASKS = {
    "tril": (lambda n, m: ones(n, m).tril(), CAUSAL),
    "triu": (lambda n, m: torch.triu(torch.full((n, m), LOWEST), diagonal=1)[None, None], CAUSAL),
    "comparison": (lambda n, m: torch.where(distance(n, m) < 0, -math.inf, 0.0), CAUSAL),
    "in place": (filled_in_place, CAUSAL),
    "a wide window": (lambda n, m: (distance(n, m) >= 0) & (distance(n, m) < 6), CAUSAL),
    "equal to a number": (lambda n, m: torch.full((n, m), LOWEST).triu(1) != LOWEST, CAUSAL),
    "equal once rounded": (lambda n, m: torch.full((n, m), -1e20).triu(1) != -1e20, []),
    "nothing hidden": (ones, [("causal", "unmasked", 1)]),
    "a narrow window": (lambda n, m: (distance(n, m) >= 0) & (distance(n, m) < 5), []),
    "one more diagonal": (lambda n, m: ones(n, m).tril(1), []),
    "no diagonal": (lambda n, m: distance(n, m) > 0, []),
    "a soft penalty": (lambda n, m: torch.full((n, m), -20.0).triu(1), []),
    "ones as a bias": (lambda n, m: torch.ones(n, m).tril(), []),
    "one element": (but_for_one_element, []),
    "through a view": (changed_through_a_view, []),
}


@pytest.mark.parametrize(("build", "found"), MASKS.values(), ids=MASKS)
def test_only_a_mask_that_is_proven_causal_is_dropped(build, found):
    check(lambda q, k, v: sdpa(q, k, v, build(q.shape[2], k.shape[2])), found)


def test_a_mask_that_is_causal_only_on_the_traced_input_stays():
    calls = [*draw(), ones(6, 6).tril()], [*draw(), ones(6, 6).triu()]
    check(lambda q, k, v, mask: sdpa(q, k, v, mask & ones(6, 6)), [], *calls)


@pytest.mark.parametrize(("diagonal", "found"), [(0, CAUSAL), (3, [])])
def test_with_more_keys_than_queries_only_the_upper_left_diagonal_is_causal(diagonal, found):
    check(lambda q, k, v: sdpa(q, k, v, ones(6, 9).tril(diagonal)), found, draw(keys=9))


@pytest.mark.parametrize(("name", "found"), [("tril", CAUSAL), ("a wide window", [])])
def test_a_proof_holds_for_every_size_of_a_dynamic_graph(name, found):
    build, calls = MASKS[name][0], (draw(5, 5), draw(11, 11))
    attend = lambda q, k, v: sdpa(q, k, v, build(q.shape[2], k.shape[2]))  # noqa: E731
    assert len(check(attend, found, *calls, dynamic=True).graphs) == 1


REPEATS = {
    "expand": (lambda t: t[:, :, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8), GROUPED),
    "interleave": (lambda t: t.repeat_interleave(2, dim=-3), GROUPED),
    "transposed": (lambda t: t.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2), GROUPED),
    "expand, other order": (lambda t: t[:, None].expand(2, 2, 2, 6, 8).flatten(1, 2), []),
    "repeat": (lambda t: t.repeat(1, 2, 1, 1), []),
}


@pytest.mark.parametrize(("repeat", "found"), REPEATS.values(), ids=REPEATS)
def test_only_heads_in_the_librarys_order_are_shared(repeat, found):
    check(lambda q, k, v: sdpa(q, repeat(k), repeat(v)), found, draw(heads=2))


def test_keys_that_change_after_their_copy_are_not_shared():
    def attend(q, k, v):
        wide = k.repeat_interleave(2, 1)
        k[:, :, 0].zero_()
        return sdpa(q, wide, v.repeat_interleave(2, 1))

    check(attend, [], draw(heads=2))


def test_decoding_reads_the_cache_and_its_length_at_every_call():
    def step(q, k, v, length):
        k.index_copy_(2, length, q[:, :2])
        mask = (torch.arange(6) <= length).expand(2, 1, 1, 6)
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    calls = ([*draw(1, heads=2), torch.tensor([length])] for length in (1, 4))
    check(step, [("grouped", None, 2)], *calls)


def test_gradients_reach_shared_heads():
    def attend(q, k, v):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), ones(6, 6).tril())

    inputs, rewritten = draw(heads=2, requires_grad=True), Rewritten(attend)
    gradients = (torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (rewritten, attend))
    torch.testing.assert_close(*gradients)
    assert rewritten.found == [("causal", "causal", 2)]


def test_a_forced_backend_stays():
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            q = sdpa(q, k, v, ones(6, 6).tril())
        return sdpa(q, k, v, ones(6, 6).tril())

    check(attend, CAUSAL)
    with sdpa_kernel(SDPBackend.MATH):
        check(attend, [])


def padding():
    """The first sequence is padded on the left, and the second is all padding."""
    return torch.stack([torch.arange(6) > 1, torch.zeros(6, dtype=torch.bool)])[:, None, None]


@pytest.mark.parametrize("fill", [LOWEST, -math.inf])
def test_a_strided_bias_is_made_contiguous_once_and_masked_rows_give_the_same(fill):
    def attend(q, k, v, table, keep):
        bias = table.permute(2, 0, 1)[None]
        for _ in range(2):
            q = sdpa(q, k, v, torch.where(keep, bias, fill))
        return q

    calls = ([*draw(), torch.randn(6, 6, 4) * n, padding() & ones(6, 6)] for n in (1, 3))
    [graph] = check(attend, [("bias", None, 1)] * 2, *calls).graphs
    [mask] = {node.args[3] for node in graph.find_nodes(op="call_function", target=sdpa)}
    assert mask.meta["example_value"].is_contiguous()


def test_a_fill_that_overflows_to_infinity_still_empties_a_row():
    def attend(q, k, v, table, keep):
        return sdpa(q, k, v, torch.where(keep, table.permute(2, 0, 1)[None], -1e9))

    keep = (padding() & ones(6, 6)).mT.contiguous().mT
    rewritten = Rewritten(attend)
    output = rewritten(*draw(dtype=torch.float16), torch.randn(6, 6, 4).half(), keep)
    assert rewritten.found
    assert not output[1].any()


def test_a_bias_stays_if_it_is_contiguous_or_is_trained():
    check(sdpa, [], [*draw(), torch.randn(6, 6)])
    check(sdpa, [], [*draw(requires_grad=True), torch.randn(6, 6).T])


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))


def with_in_place_steps(q, k, v):
    weights = torch.einsum("bhqd,bhkd->bhqk", q, k)
    weights *= 0.3
    weights.masked_fill_(ones(6, 6).triu(1), -math.inf)
    weights = dropout(torch.softmax(weights, 3), 0.1, training=False)
    return torch.einsum("bhqk,bhkd->bhqd", weights, v).view(-1)


def with_its_weights(q, k, v):
    weights = scores(q, k).softmax(-1)
    return weights @ v, weights


BY_HAND = {
    "plain": (lambda q, k, v: scores(q, k).softmax(-1) @ v, "unmasked"),
    "three axes": (lambda q, k, v: torch.bmm((q[0] @ k[0].mT).softmax(-1), v[0]), "unmasked"),
    "added": (lambda q, k, v: (filled_in_place(6, 6) + scores(q, k)).softmax(-1) @ v, "causal"),
    "in place": (with_in_place_steps, "causal"),
    "another axis": (lambda q, k, v: scores(q, k).softmax(-2) @ v, None),
    "capped": (lambda q, k, v: scores(q, k).tanh().softmax(-1) @ v, None),
    "scaled mask": (lambda q, k, v: ((scores(q, k) + v[..., :6]) * 2).softmax(-1) @ v, None),
    "soft": (lambda q, k, v: scores(q, k).masked_fill(~ones(6, 6), -9).softmax(-1) @ v, None),
    "fp32 scores": (lambda q, k, v: scores(q, k).softmax(-1).bfloat16() @ v.bfloat16(), None),
    "weights used": (with_its_weights, None),
}


@pytest.mark.parametrize(("attend", "pattern"), BY_HAND.values(), ids=BY_HAND)
def test_attention_by_hand(attend, pattern):
    check(attend, [("manual", pattern, 1)] if pattern else [])


def by_hand(q, k, v):
    return scores(q, k).softmax(-1) @ v


def with_a_later_write(q, k, v):
    k = k[:, :2] + 1
    output = sdpa(q, k.repeat_interleave(2, 1), v[:, :2].repeat_interleave(2, 1))
    return output + k.mul_(2).sum()


def with_a_copy(*tensors):
    q, k, v = (it.transpose(1, 2) for it in tensors)
    return by_hand(q, k, v).transpose(1, 2).flatten(2)


TRAINED = {
    "returned": (lambda *it: by_hand(*it).flatten(2), False),
    "changed": (lambda *it: by_hand(*it).mul_(2) + 1, False),
    "keys changed": (with_a_later_write, False),
    "copied": (with_a_copy, True),
}


@pytest.mark.parametrize(("attend", "is_found"), TRAINED.values(), ids=TRAINED)
def test_no_later_write_reaches_what_a_fused_kernel_saves(attend, is_found):
    inputs, rewritten = draw(requires_grad=True), Rewritten(attend, form=-1)
    losses = (f(*inputs).mul_(3).sin().sum() for f in (rewritten, attend))
    gradients = (torch.autograd.grad(loss, inputs) for loss in losses)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert bool(rewritten.found) == is_found


def test_attention_by_hand_with_dropout_keeps_its_draws():
    rewritten = Rewritten(lambda q, k, v: dropout(scores(q, k).softmax(-1), 0.1) @ v)
    rewritten(*draw())
    assert not rewritten.found


@pytest.mark.parametrize("fill", [LOWEST, -math.inf])
def test_by_hand_a_mask_is_read_at_every_call_and_hides_a_keys_nan(fill):
    def attend(q, k, v, keep):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return scores(q, k).masked_fill(keep == 0, fill).softmax(-1) @ v

    spoiled = draw(heads=2)
    spoiled[1][0, 0, 0, 0] = spoiled[1][0, 1, 4, 0] = math.nan
    calls = [*draw(heads=2), padding() | ones(6, 6).tril()], [*spoiled, padding() & ones(6, 6)]
    check(attend, [("manual", None, 2)], *calls)


def test_a_scale_that_changes_between_calls_is_not_kept():
    def attend(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    rewritten = Rewritten(attend, dynamic=True)
    for scale in (0.3, 0.7):
        torch.testing.assert_close(rewritten(*draw(), scale), attend(*draw(), scale))
    assert rewritten.found


@pytest.mark.parametrize("wrap", [lambda fill: fill, lambda fill: torch.full((), fill)])
@pytest.mark.parametrize("kind", [int, float])
def test_a_fill_that_changes_between_calls_is_not_kept(wrap, kind):
    def attend(q, k, v, fill):
        return torch.where(ones(6, 6).tril(), scores(q, k), wrap(fill)).softmax(-1) @ v

    rewritten = Rewritten(attend, dynamic=True)
    for fill in map(kind, (-1e9, -3)):
        torch.testing.assert_close(rewritten(*draw(), fill), attend(*draw(), fill))


def test_weights_and_buffers_that_change_between_calls_are_read_again():
    project, table = torch.nn.Linear(8, 8), torch.nn.Embedding(36, 4)
    project.keep = torch.nn.Buffer(ones(6, 6).tril())

    def attend(q, k, v):
        k, v = project(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        q = sdpa(q, k, v, table.weight.view(6, 6, 4).permute(2, 0, 1))
        return scores(q, k).masked_fill(~project.keep, -math.inf).softmax(-1) @ v

    rewritten, inputs = Rewritten(attend), draw(heads=2)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(rewritten(*inputs), attend(*inputs))
            project.weight.normal_()
            table.weight.normal_()
            project.keep.copy_(ones(6, 6).triu())
    assert rewritten.found == [("bias", None, 2), ("manual", None, 2)]


@pytest.mark.parametrize(
    ("dtypes", "is_found"),
    [([torch.bfloat16], True), ([torch.float32], False), ([torch.bfloat16] * 2, False)],
)
def test_a_bias_is_never_rounded_to_the_kernels_type(dtypes, is_found):
    def attend(q, k, v, *biases):
        weights = scores(q, k).float()
        for bias in biases:
            weights = weights + bias
        return weights.softmax(-1).to(v.dtype) @ v

    far = (1400 + 0.7 * torch.arange(6)).to  # as ALiBi's is, late in a long sequence
    inputs, rewritten = [*draw(dtype=torch.bfloat16), *map(far, dtypes)], Rewritten(attend)
    torch.testing.assert_close(rewritten(*inputs), attend(*inputs), atol=0.05, rtol=0)
    assert bool(rewritten.found) == is_found


def test_in_fp16_a_padded_row_still_sees_the_keys_that_a_fill_hides():
    lowest = torch.finfo(torch.float16).min

    def attend(q, k, v, padding):
        return (scores(q, k).masked_fill(~ones(6, 6).tril(), lowest) + padding).softmax(-1) @ v

    check(attend, [], [*draw(dtype=torch.float16), (torch.arange(6) < 2).half() * lowest])


def test_attention_under_forward_mode_differentiation_stays():
    def attend(q, k, v):
        with forward_ad.dual_level():
            output = scores(forward_ad.make_dual(q, k), k).softmax(-1) @ v
            return forward_ad.unpack_dual(output).tangent

    check(attend, [])
