"""Prints how many tensors each norm of a small ViT takes on a GPU, as written and rewritten."""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._triton import has_triton

from kernelopt.runtime.wrapper import Wrapper
from tests.engine.codegen.cuda_kernels import codegen
from tests.runtime.graph.rewriting import Rewritten

WIDTH = 48
IMAGES, FILTERS = (2, 3, 16, 16), (WIDTH, 3, 4, 4)


def embed(images, filters, bias):
    return F.conv2d(images, filters, bias, stride=4)


def count_tensors(embedding):
    def run(images):
        filters, bias = images.new_empty(FILTERS), images.flatten()[:WIDTH]
        stream = embedding(images, filters, bias).flatten(2).transpose(1, 2)
        for _ in range(6):
            stream = stream + F.layer_norm(stream, [WIDTH]) @ images.new_empty(WIDTH, WIDTH)
        return stream

    source = codegen.wrapper_of(SimpleNamespace(run=run, shape=IMAGES, dtype=torch.bfloat16))
    kernels = (window.launches[0].kernel for window in Wrapper(source).windows(1))
    norms = (kernel for kernel in kernels if "layer_norm" in kernel.name)
    return [sum(map(norm.takes_pointer, norm.parameters)) for norm in norms]


if __name__ == "__main__":
    rewritten = Rewritten(embed)
    rewritten(*(torch.randn(shape).bfloat16() for shape in (IMAGES, FILTERS, WIDTH)))
    [graph] = rewritten.graphs
    codegen.pretend_to_have_a_gpu()
    has_triton.cache_clear()  # Dynamo has asked already
    print(json.dumps([*map(count_tensors, (embed, lambda *it: graph.owning_module(*it)[0]))]))
