"""Calls cuDNN on the model's own layout, without Inductor's channels-last copies."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Layout, require
from kernelopt.engine.codegen.ir.index import Index, apply_strides
from kernelopt.engine.codegen.ir.values import TRUE, Load, Value
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.epilogue import MAX_WINDOW, Tap
from kernelopt.engine.codegen.library.tile import substitute_result
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.core.plan import Region, View

CONFIGS = ((1024, 8), (2048, 8))


def apply(region: Region) -> Iterator[Choice]:
    site = read_call_site(region)
    library, epilogue = site.call, site.epilogue
    is_between = 0 < library.position < len(region.baseline.steps)
    require(is_between, "there is no copy to skip, or no launch that reads the result")
    require(not region.smaller, "a plan repeats a library call at one size only")
    builder, shape = PlanBuilder(region), library.result.shape
    scratch = builder.add_scratch(library.result.dtype, math.prod(shape))
    result = View.make_contiguous(scratch, library.result.dtype, shape)
    strides = [step * stride for step, stride in zip(epilogue.steps, result.stride, strict=True)]

    def load_result(tap: Tap) -> Value:
        offset = sum((at * by for at, by in zip(tap, result.stride, strict=True)), Index())
        return Load(result.buffer, apply_strides(epilogue.axes, strides) + offset, TRUE, "0.0")

    stage = substitute_result(epilogue, load_result)
    stage = rewrites.unroll(stage, rewrites.find_unrollable(stage.reductions, MAX_WINDOW))
    require(stage.is_pointwise and not epilogue.merge, "a reduction follows the call")
    builder.add_stage(stage, Layout(stage).list_tilings()[0])
    call = replace(library, result=result, position=0)
    for config in CONFIGS:
        plan = replace(builder.build(config), scratch=(), library=call)
        yield Choice(plan, "native-layout", site.parameters, {"elements": config[0]})
