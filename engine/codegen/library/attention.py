"""Computes fp32 attention as two fp16x3 GEMMs, with the scores in scratch between them."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.library import matmul
from kernelopt.engine.codegen.library.batch import count_points, is_batch
from kernelopt.engine.codegen.library.call_site import CallSite, read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.epilogue import make_plain_epilogue
from kernelopt.engine.codegen.library.matmul_launches import Config, Matmul, Method
from kernelopt.engine.codegen.library.template_calls import launch_template
from kernelopt.engine.codegen.library.tile_config import choose_block
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, Region, View

MAX_KEYS = 16384  # a row of scores is held in registers
CONFIGS_TRIED = 2
METHODS: tuple[Method, ...] = ("fp16x3-on-load", "fp16x3")


def apply(region: Region) -> Iterator[Choice]:
    site = read_call_site(region)
    library = site.call
    options = library_calls.get_attention_options(library)
    require(len(library.operands) <= 3 and not options.get("dropout_p"), "it has a mask or dropout")
    require(library.result.dtype == "float32", "it is not in fp32")
    query, key, value = library.operands
    (*batches, queries, width), keys = query.shape, key.shape[-2]
    is_long_enough = min(width, keys, queries, value.shape[-1]) >= matmul.MIN_FP16X3_K
    require(is_long_enough and keys <= MAX_KEYS, "its sizes do not suit two GEMMs")
    require(site.uses_whole_result and [*key.shape[:-2]] == batches, "it crops, or shares heads")
    for method in METHODS:
        for config in matmul.CONFIGS[method][:CONFIGS_TRIED]:
            yield _make_choice(site, method, config)


def _make_choice(site: CallSite, method: Method, config: Config) -> Choice:
    library, builder = site.call, PlanBuilder(site.region)
    query, key, value = library.operands
    (*batches, queries, width), keys = query.shape, key.shape[-2]
    options, shape = library_calls.get_attention_options(library), (*batches, queries, keys)
    scale, block = options.get("scale"), choose_block(keys, 32, MAX_KEYS)
    sizes = {"QUERIES": queries, "KEYS": keys, "SCALE": width**-0.5 if scale is None else scale}
    rows, has_batch = count_points(*site.epilogue.axes[:-1]), is_batch(site.epilogue.axes[0])
    scratch = builder.add_scratch("float32", rows * keys)
    scores = View.make_contiguous(scratch, query.dtype, shape)
    first = Library("scores", (query, _transpose(key)), scores)
    stored = make_plain_epilogue(scores, has_batch=has_batch)
    scoring = Matmul(builder, first, stored, method, config)
    scoring.write()
    sizes["IS_CAUSAL"] = bool(options.get("is_causal"))
    buffers, grid = {"scores": scores.buffer}, [rows]
    warps = choose_block(block // 512, 1, 32)
    launch_template(builder, "softmax_in_place", buffers, sizes, {"KEY_BLOCK": block}, grid, warps)
    second = Library("weighted_sum", (scores, value), library.result)
    weighting = Matmul(builder, second, site.epilogue, method, config)
    weighting.write()
    return Choice(
        replace(builder.build(), scheme="split-fp16"),
        method,
        site.parameters,
        asdict(config),
        lambda: (_make_choice(site, method, c) for c in matmul.list_neighbors(method, config)),
        lambda other: _make_choice(other, method, config),
        lambda: _make_choice(site, method, config.shrink()),
        max(scoring.shared_bytes, weighting.shared_bytes),
        configure=lambda stored: _make_choice(site, method, Config.read(stored)),
    )


def _transpose(view: View) -> View:
    shape, stride = ((*each[:-2], each[-1], each[-2]) for each in (view.shape, view.stride))
    return replace(view, shape=shape, stride=stride)
