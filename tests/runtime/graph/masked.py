"""Runs the cases of test_masked_attention.py in a process of their own, where Triton interprets."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.runtime.graph.rewriting import Rewritten
from tests.runtime.graph.subprocesses import print_results

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RULES = ["masked-attention", "windowed-attention"]
LOWEST = torch.finfo(torch.bfloat16).min
KEYS, TOKENS, WINDOWS = 300, 49, 2


def draw(batch=2, heads=2, shared=2, queries=KEYS, keys=KEYS, size=16, dtype=torch.float16):
    shapes = (batch, queries, heads, size), *[(batch, keys, shared, size)] * 2
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def spans(*bounds, keys=KEYS):
    at = torch.arange(keys)
    return torch.stack([(low <= at) & (at < high) for low, high in bounds])[:, None, None]


def behind(queries=KEYS, keys=KEYS):
    return torch.arange(queries, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)


def compare(attend, *calls, **options):
    """Return the rules that matched, and the largest difference from the exact result."""
    rewritten, worst = Rewritten(attend, rules=RULES, **options), 0.0
    for inputs in calls:
        exact = attend(*(it.double() if it.is_floating_point() else it for it in inputs))
        found = rewritten(*inputs)
        distance = (found - exact).abs().masked_fill(found.isnan() & exact.isnan(), 0)
        worst = max(worst, distance.nan_to_num(math.inf).max().item())
    assert len(rewritten.graphs) == 1
    return [rule for rule, *_ in rewritten.found], worst


def copied(q, k, v, mask):
    return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)


def biased(q, k, v, table, keep):
    bias = table.permute(2, 0, 1)[None]
    for _ in range(2):
        q = sdpa(q, k, v, torch.where(keep, bias, LOWEST), scale=0.2)
    return q.transpose(1, 2).contiguous().view(-1)


def sliding(x):
    return sdpa(x, x, x, behind(x.shape[2], x.shape[2]).abs() < 50, scale=0.05)


def filled(fill):
    return lambda q, k, v, hide: (q @ k.mT / 4).masked_fill(hide, fill).softmax(-1) @ v


def windows_by_hand(q, k, v, bias, mask=None, softmax=lambda it: it.softmax(-1)):
    scores = (q * 0.25) @ k.transpose(-2, -1) + bias
    if mask is not None:
        shape = scores.shape[1:]
        scores = scores.view(-1, WINDOWS, *shape) + mask.unsqueeze(1).unsqueeze(0)
        scores = scores.view(-1, *shape)
    return (softmax(scores) @ v).transpose(1, 2).reshape(len(q), q.shape[2], -1)


def windows_by_call(q, k, v, bias, mask):
    wide = mask.view(1, WINDOWS, 1, TOKENS, TOKENS).expand(len(q) // WINDOWS, -1, 2, -1, -1)
    return sdpa(q, k, v, bias + wide.reshape(-1, 2, TOKENS, TOKENS))


def windows_in_the_other_order(q, k, v, bias, mask):
    wide = mask.view(WINDOWS, 1, 1, TOKENS, TOKENS).expand(-1, len(q) // WINDOWS, 2, -1, -1)
    return sdpa(q, k, v, bias + wide.reshape(-1, 2, TOKENS, TOKENS))


def one_mask_for_each_image(q, k, v, bias, mask):
    scores = (q @ k.mT / 4 + bias).view(WINDOWS, -1, 2, TOKENS, TOKENS) + mask[:, None, None]
    return scores.view(-1, 2, TOKENS, TOKENS).softmax(-1) @ v


def draw_windows(images=3, tokens=TOKENS, fill=-100.0, dtype=torch.float16):
    mask = torch.where(torch.rand(WINDOWS, tokens, tokens) < 0.4, fill, 0.0)
    mask[1, 5] = fill
    terms = torch.randn(1, 2, tokens, tokens).to(dtype), mask.to(dtype)
    return [*draw(images * WINDOWS, queries=tokens, keys=tokens, dtype=dtype), *terms]


def list_masked_cases():
    padding, left = spans((0, 300), (0, 130)), spans((200, 300), (0, 0))
    causal, bf16 = behind() >= 0, draw(dtype=torch.bfloat16)
    one_hole, one_key = torch.ones_like(causal), causal.clone()
    one_hole[150, 100], one_key[3, 299] = False, True
    yield "padded", compare(sdpa, [*draw(), padding], [*draw(), spans((70, 200), (0, 1))])
    yield "one element", compare(sdpa, [*draw(), one_hole], [*draw(), one_key])
    yield "sliding", compare(sdpa, [*draw(size=24), behind().abs() < 40])
    yield "per head", compare(sdpa, [*draw(), torch.stack([causal, causal.T.contiguous()])])
    yield "copied heads", compare(copied, [*draw(heads=4), causal & padding])
    yield "more keys", compare(sdpa, [*draw(queries=20), behind(20) >= -280])
    yield "empty rows", compare(sdpa, [*bf16, torch.where(causal & left, 0, LOWEST).bfloat16()])
    yield "a bias alone", compare(sdpa, [*draw(), torch.randn(KEYS, KEYS).half()])
    table = torch.randn(KEYS, KEYS, 2).bfloat16()
    table[7] = -math.inf  # this row sees only the keys that the mask hides
    yield "a bias and padding", compare(biased, [*bf16, table, left], [*bf16, table, padding])
    for fill in (LOWEST, -math.inf):
        yield f"filled with {fill:.0e}", compare(filled(fill), [*bf16, ~(causal & left)])
    calls = [draw(3, queries=n)[:1] for n in (70, 128, 200)]
    torch._dynamo.mark_dynamic(calls[0][0], 2)
    yield "dynamic", compare(sliding, *calls, dynamic=None)

    yield "one query", compare(sdpa, [*draw(queries=1), padding])
    yield "fp32", compare(sdpa, [*draw(dtype=torch.float32), padding])
    yield "training", compare(sdpa, [*(it.requires_grad_() for it in draw()), padding])
    yield "an fp32 mask", compare(sdpa, [*draw(), torch.where(padding, 0.0, LOWEST)])
    yield "narrow values", compare(sdpa, [*draw()[:2], draw(size=32)[2], padding])
    yield "one batch of keys", compare(sdpa, [draw()[0], *draw(batch=1)[1:], padding])
    yield "a negative scale", compare(lambda *it: sdpa(*it, scale=-0.2), [*draw(), padding])
    yield "dropout", compare(lambda *it: sdpa(*it, dropout_p=1e-9), [*draw(), padding])


def list_window_cases():
    yield "unshifted", compare(windows_by_hand, draw_windows()[:4])
    yield "shifted", compare(windows_by_hand, draw_windows(), draw_windows(fill=-math.inf))
    yield "by the call", compare(windows_by_call, draw_windows(), draw_windows(fill=-math.inf))
    yield "in fp32", compare(windows_by_hand, draw_windows(tokens=9, dtype=torch.float32))
    yield "large windows", compare(windows_by_hand, draw_windows(tokens=81))
    yield "other order", compare(windows_in_the_other_order, draw_windows(dtype=torch.bfloat16))
    yield "a mask for each image", compare(one_mask_for_each_image, draw_windows())
    trained = draw_windows()
    trained[3].requires_grad_()
    yield "trained", compare(windows_by_hand, trained)


def find_spoiled_rows():
    """A key that no query sees has a NaN, and so has one that only the last ten see."""
    (q, k, v), keep = draw(1, 1, 1), (behind() >= 0) & spans((100, 300))
    k[0, 0, 5, 0] = k[0, 0, 290, 0] = math.nan
    rewritten = Rewritten(filled(-math.inf), rules=RULES)
    return rewritten(q, k, v, ~keep)[0, 0, 100:].isnan().all(-1).nonzero().flatten().tolist()


def compare_empty_rows():
    """In fp16, the mask that a model builds is rounded or overflows where it hides a whole row."""
    keep, bias = spans((0, 20), (0, 0), keys=40), 3 * torch.randn(2, 9, 40).half()
    hiding = torch.where(keep, 0.0, torch.finfo(torch.float16).min).half()
    inputs = *draw(queries=9, keys=40), hiding, bias

    def attend(q, k, v, hiding, bias):
        return torch.stack([sdpa(q, k, v, hiding + it) for it in (bias, hiding)])

    rewritten = Rewritten(attend, rules=RULES)
    distance = (rewritten(*inputs) - attend(*inputs)).abs().max().item()
    return len(rewritten.found), distance


def count_scans():
    rewritten = Rewritten(biased, rules=RULES)
    rewritten(*draw(dtype=torch.bfloat16), torch.randn(KEYS, KEYS, 2).bfloat16(), behind() >= 0)
    return sum("find_spans" in str(node.target) for node in rewritten.graphs[0].nodes)


def run_cases():
    results = dict([*list_masked_cases(), *list_window_cases()])
    results |= {"spoiled rows": find_spoiled_rows(), "rounded rows": compare_empty_rows()}
    return results | {"scans": count_scans()}


if __name__ == "__main__":
    print_results(run_cases)
