"""Runs the cases of test_cross_entropy.py in their own process, where Triton can interpret."""

import functools
import math

import torch
from torch.nn.functional import cross_entropy, linear, pad

from tests.runtime.graph.differentiating import try_check
from tests.runtime.graph.subprocesses import print_results

RULES, CLASSES = ["cross-entropy", "padded-matmul"], 2051


def draw(rows=(2, 3), classes=CLASSES, dtype=torch.bfloat16, ignored=-100):
    labels = torch.randint(classes, rows)
    labels.view(-1)[:3] = torch.tensor([classes - 1, ignored, 0])
    return [torch.randn(*rows, classes, dtype=dtype, requires_grad=True), labels]


def draw_head(rows=(2, 3), width=8):
    shapes = (*rows, width), (CLASSES, width)
    x, weight = (torch.randn(it, dtype=torch.bfloat16, requires_grad=True) for it in shapes)
    return [x / 8, weight, draw(rows)[1]]


def flattened(logits, labels, **options):
    return cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


def upcast(logits, labels):
    """This is how transformers spells it."""
    labels = pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1))


def shifted(logits, labels):
    return flattened(logits.float()[..., :-1, :].contiguous(), labels[..., 1:].contiguous())


def returning(logits, labels):
    return logits, flattened(logits, labels)


def changed_later(logits, labels):
    loss = flattened(logits, labels)
    logits.mul_(2)
    return loss


def after_head(loss):
    return lambda x, weight, labels: loss(linear(x, weight), labels)


def draw_non_finite():
    logits, labels = draw((7,), dtype=torch.float32)
    rows = logits.data
    rows[0, :-1], rows[1, 5], rows[2], rows[3, -1] = -math.inf, math.nan, -math.inf, math.inf
    rows[4, labels[4]], rows[5] = -math.inf, rows[5] * 100 - 1e4
    return [logits, labels]


def list_cases():
    each = functools.partial(flattened, reduction="none")
    logits, labels = draw()
    return {
        "upcast": (upcast, draw()),
        "fp16 sum": (functools.partial(flattened, reduction="sum"), draw(dtype=torch.float16)),
        "mean's old name": (functools.partial(flattened, reduction="elementwise_mean"), draw()),
        "another ignore_index": (functools.partial(each, ignore_index=-1), draw(ignored=-1)),
        "all ignored": (flattened, [logits, torch.full_like(labels, -100)]),
        "non-finite": (each, draw_non_finite()),
        "several blocks": (each, draw((3,), 17001, torch.float32)),
        "strided": (cross_entropy, [logits[0].T.contiguous().T, labels[0]]),
        "shifted": (shifted, draw()),
        "after a matmul": (after_head(upcast), draw_head()),
        "inference": (after_head(shifted), [it.detach() for it in draw_head()]),
        "padded": (after_head(upcast), draw_head((2, 64), 128)),
        "padded and returned": (after_head(returning), draw_head((2, 64), 128)),
        "smoothed": (functools.partial(flattened, label_smoothing=0.1), draw()),
        "weighted": (lambda x, y: flattened(x, y, weight=x[0, 0].detach().abs()), draw()),
        "probabilities": (lambda x, _: cross_entropy(x[0], x[1].softmax(-1)), draw()),
        "capped": (lambda x, y: flattened(x.tanh(), y), draw()),
        "rounded": (lambda x, y: flattened(x.to(torch.bfloat16), y), draw(dtype=torch.float32)),
        "fewer classes": (lambda x, y: cross_entropy(x[0, :, :-1], y[0] // 2 % 9), draw()),
        "few classes": (flattened, draw(classes=10)),
        "changed later": (after_head(changed_later), draw_head()),
    }


def run_cases():
    results = {name: try_check(RULES, *case) for name, case in list_cases().items()}
    return results | {"dynamic": try_check(RULES, upcast, draw(), draw((4, 5)), dynamic=None)}


if __name__ == "__main__":
    print_results(run_cases)
