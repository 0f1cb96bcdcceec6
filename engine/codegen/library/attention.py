"""fp32 attention as two products of halves, with the scores kept in scratch between them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.codegen.ir.values import Unsupported
from kernelopt.engine.codegen.library import matmul
from kernelopt.engine.codegen.library.assembly import Assembly, Offer, block_for
from kernelopt.engine.codegen.library.call_site import Surroundings, contiguous, stored_as_it_is
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, View

MOST_KEYS = 16384  # a row of scores is held in registers
CONFIGS_TRIED = 2
METHODS: tuple[matmul.Method, ...] = ("halves of one", "halves")


def offers(around: Surroundings) -> Iterator[Offer]:
    library = around.call
    options = library_calls.get_attention_options(library)
    if len(library.operands) > 3 or options.get("dropout_p") or library.result.dtype != "float32":
        raise Unsupported("it has a mask or dropout, or is not in fp32")
    query, key, value = library.operands
    (*batches, queries, width), keys = query.shape, key.shape[-2]
    is_long_enough = min(width, keys, queries, value.shape[-1]) >= matmul.SHORTEST_SPLIT_SUM
    shares_heads = [*key.shape[:-2]] != batches
    if not (around.uses_whole_result and is_long_enough) or keys > MOST_KEYS or shares_heads:
        raise Unsupported("its sizes do not suit two plain products")
    for method in METHODS:
        for config in matmul.CONFIGS[method][:CONFIGS_TRIED]:
            yield _offer(around, method, config)


def _offer(around: Surroundings, method: matmul.Method, config: matmul.Config) -> Offer:
    library, assembly = around.call, Assembly(around.region)
    query, key, value = library.operands
    (*batches, queries, width), keys = query.shape, key.shape[-2]
    options, shape = library_calls.get_attention_options(library), (*batches, queries, keys)
    scale, block = options.get("scale"), block_for(keys, 32, MOST_KEYS)
    sizes = {"QUERIES": queries, "KEYS": keys, "SCALE": width**-0.5 if scale is None else scale}
    scores = contiguous(assembly.scratch("float32", math.prod(shape)), query, shape)
    first = Library("scores", (query, _transposed(key)), scores)
    scoring = matmul.Matmul(assembly, first, stored_as_it_is(scores), method, config)
    scoring.write()
    assembly.launch_template(
        "softmax_in_place",
        {"scores": scores.buffer},
        {**sizes, "IS_CAUSAL": bool(options.get("is_causal"))},
        {"KEY_BLOCK": block},
        (math.prod(shape[:-1]),),
        warps=block_for(block // 512, 1, 32),
    )
    second = Library("weighted_sum", (scores, value), library.result)
    weighting = matmul.Matmul(assembly, second, around.epilogue, method, config)
    settings = weighting.write()
    return Offer(
        f"attention {matmul.DESCRIPTIONS[method]}{around.described}, launched with {settings}",
        assembly.plan("split-fp16"),
        lambda: (_offer(around, method, near) for near in matmul.neighbours(method, config)),
        lambda other: _offer(other, method, config),
        shared_bytes=max(scoring.shared_bytes, weighting.shared_bytes),
        smaller=lambda: _offer(around, method, config.shrink()),
    )


def _transposed(view: View) -> View:
    shape, stride = ((*each[:-2], each[-1], each[-2]) for each in (view.shape, view.stride))
    return replace(view, shape=shape, stride=stride)
