"""The same convolution on the model's own layout, without Inductor's channels-last copies."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.codegen.emit.builder import Program
from kernelopt.engine.codegen.ir.tiling import Layout
from kernelopt.engine.codegen.ir.values import TRUE, Load, Unsupported, Value
from kernelopt.engine.codegen.library.assembly import Offer
from kernelopt.engine.codegen.library.call_site import Surroundings, contiguous, dense
from kernelopt.engine.codegen.library.tile import with_result
from kernelopt.engine.codegen.schedules.seeds import POINTWISE


def offers(around: Surroundings) -> Iterator[Offer]:
    region, library, epilogue = around.region, around.call, around.epilogue
    if not 0 < library.position < len(region.baseline.steps):
        raise Unsupported("there is no copy to skip, or no launch that reads the result")
    program, shape = Program(region), library.result.shape
    scratch = program.new_scratch(library.result.dtype, math.prod(shape))
    result = contiguous(scratch.name, library.result, shape)
    strides = [step * stride for step, stride in zip(epilogue.steps, result.stride, strict=True)]

    def loaded(tap: tuple[int, ...]) -> Value:
        offset = sum(at * stride for at, stride in zip(tap, result.stride, strict=True))
        return Load(result.buffer, dense(epilogue.axes, strides) + offset, TRUE, "0.0")

    stage = with_result(epilogue, loaded)
    program.add(stage, Layout(stage).tilings()[0])
    call = replace(library, result=result, position=0)
    for seed in POINTWISE[:2]:
        plan = replace(program.plan(*seed), scratch=(), library=call)
        yield Offer("the library's convolution, without the channels-last copies", plan)
