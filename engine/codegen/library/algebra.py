"""Skips a GEMM whose rows are only summed: each row's mean is x times the mean of W's columns."""

from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Stage, Unsupported, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent
from kernelopt.engine.codegen.ir.operators import FP32, Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, Op, Reduce, Value
from kernelopt.engine.codegen.library.batch import Varying
from kernelopt.engine.codegen.library.call_site import fold_prologue, fuse_steps
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.epilogue import find_loads
from kernelopt.engine.codegen.library.template_calls import launch_template
from kernelopt.engine.codegen.library.tile_config import choose_block
from kernelopt.engine.codegen.passes.fuse import align_reductions
from kernelopt.engine.codegen.tidy import Caption, caption_compiled, tidy
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import LaunchPlan, Library, Region, View, make_module

LINEAR = (Operator.ADD, Operator.SUB, Operator.NEG)


def apply(region: Region) -> Iterator[Choice]:
    library = fold_prologue(region)
    result, later = library.result, region.baseline.steps[library.position :]
    is_plain = library.function in ("mm", "addmm") and result.dtype == "float32"
    is_temporary = later and not region.get_buffer(result.buffer).is_output
    require(is_plain and is_temporary, "it is no fp32 product that only the next launch needs")
    require(not library_calls.is_scaled(library), "it is scaled")
    _check_only_summed(region, align_reductions(fuse_steps(region, later)), library.result)
    plan = _concatenate(_plan_means(region, library), replace(region.baseline, steps=later))
    yield Choice(plan, "algebra", {"call": library.function})


def _check_only_summed(region: Region, stage: Stage, result: View) -> None:
    """Raise `Unsupported` unless a row's mean can stand in for each of its elements."""
    loads = find_loads(region, stage, result)
    require(len(loads) == 1, "the product is not read once")
    [load] = loads
    require(load.is_plain and load.pointer == result.buffer, "the product is not read in full")
    sums = [r for r in stage.reductions if load in values.toposort(r.children)]
    over = sums[0].over if sums else frozenset[Axis]()
    row = load.index.substitute(dict.fromkeys(over, Index()))
    column = load.index - row
    (rows, columns), (row_stride, column_stride) = result.shape, result.stride
    is_row = row == Index(row.terms) and all(by % row_stride == 0 for _, by in row.terms)
    is_column = column.is_one_to_one and column.axes == over and column.highest == columns - 1
    covers = column_stride == 1 and extent(over) == columns and row.highest < rows * row_stride
    if not (is_row and is_column and covers and _is_only_summed(stage, load, over)):
        raise Unsupported("the product's rows are not just summed")


def _is_only_summed(stage: Stage, load: Load, over: frozenset[Axis]) -> bool:
    """Return whether all that depends on the load is affine in it until its row is summed."""
    affine: set[Value] = {load}
    for value in stage.nodes:
        uses = [child in affine for child in value.children]
        if not any(uses):
            continue
        if isinstance(value, Reduce):
            if (value.kind, value.over, value.mask) != ("sum", over, TRUE):
                return False
        elif isinstance(value, Op) and _keeps_affine(value, uses):
            affine.add(value)
        else:
            return False
    return not any(store.value in affine for store in stage.stores)


def _keeps_affine(value: Op, uses: list[bool]) -> bool:
    if value.operator in LINEAR or values.is_cast(value, FP32):
        return True
    is_scaling = value.operator is Operator.MUL or (value.operator is Operator.DIV and uses[0])
    others = [child for child, used in zip(value.children, uses, strict=True) if not used]
    # A factor from memory may be infinite, and then the elements' signs decide between Inf and NaN.
    varies = any(v.axes or isinstance(v, Load) for v in values.toposort(others))
    return is_scaling and len(others) == 1 and not varies


def _plan_means(region: Region, library: Library) -> LaunchPlan:
    left, right = library_calls.get_factors(library)
    (k, columns), builder = right.shape, PlanBuilder(region)
    means = builder.add_scratch("float64", k)
    sizes = {"DEPTH": k, "COLUMNS": columns}
    along, across = (32, 64) if right.stride[0] == 1 else (2, 1024)
    buffers = {"right": right.buffer, "means": means}
    steps = {"DEPTH_STRIDE": right.stride[0], "COLUMN_STRIDE": right.stride[1]}
    blocks = {"DEPTH_BLOCK": along, "COLUMN_BLOCK": choose_block(columns, 1, across)}
    launch_template(builder, "mean_of_columns", buffers, sizes | steps, blocks, [cdiv(k, along)], 8)
    strides = {"LEFT_STRIDES": left.stride, "RIGHT_STRIDES": right.stride}
    *biases, _, _ = library.operands
    buffers = {"left": left.buffer, "right": right.buffer, "means": means}
    buffers |= {"bias": biases[0].buffer if biases else means, "result": library.result.buffer}
    bias_strides = (0, 0, *library_calls.get_broadcast_strides(biases[0]))[-2:] if biases else None
    output = {"BIAS_STRIDES": bias_strides, "RESULT_STRIDE": library.result.stride[0]}
    blocks = {"DEPTH_BLOCK": choose_block(k, 32, 1024)}
    blocks["COLUMN_BLOCK"] = choose_block(columns, 32, 1024)
    rows = [Varying() if region.smaller else left.shape[0]]
    launch_template(builder, "mean_of_product", buffers, sizes | strides | output, blocks, rows, 4)
    return replace(builder.build(), scheme="algebra")


def _concatenate(first: LaunchPlan, second: LaunchPlan) -> LaunchPlan:
    functions = (plan.source[plan.source.index("@triton.jit") :] for plan in (first, second))
    plan = replace(first, source=make_module(functions), steps=first.steps + second.steps)
    means = Caption("", "Puts each row's mean in the place of a product that is only summed.")
    return tidy(plan, [means] * len(first.steps) + caption_compiled(second))
