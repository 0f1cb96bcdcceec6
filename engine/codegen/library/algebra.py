"""A sum along the rows of a product needs only each row's mean: x times the mean of W's columns."""

from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.values import (
    TRUE,
    Gather,
    Load,
    Op,
    Reduce,
    Stage,
    Unsupported,
    Value,
)
from kernelopt.engine.codegen.library.assembly import Assembly, Offer, block_for, cdiv
from kernelopt.engine.codegen.library.call_site import fold_prologue, fused, loads_from
from kernelopt.engine.codegen.passes.fuse import aligned
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import LaunchPlan, Library, Region, View, make_module

ADDING = ("{0} + {1}", "{0} - {1}", "-{0}", values.TO_FLOAT)
MULTIPLYING, DIVIDING = "{0} * {1}", "{0} / {1}"
ABOUT = "exact algebra: the sum over a product's columns is taken on its right factor first"


def offers(region: Region) -> Iterator[Offer]:
    library = fold_prologue(region)
    result, later = library.result, region.baseline.steps[library.position :]
    is_plain = library.function in ("mm", "addmm") and result.dtype == "float32"
    if not (is_plain and later) or region.get_buffer(result.buffer).is_output:
        raise Unsupported("it is no fp32 product that only the next launch needs")
    if library_calls.is_scaled(library):
        raise Unsupported("it is scaled")
    _check_only_summed(region, aligned(fused(region, later)), library.result)
    yield Offer(ABOUT, _joined(_means(region, library), replace(region.baseline, steps=later)))


def _check_only_summed(region: Region, stage: Stage, result: View) -> None:
    """Then a row's mean can stand in for each of its elements. Raises `Unsupported`."""
    loads = loads_from(region, stage, result)
    if len(loads) != 1:
        raise Unsupported("the product is not read once")
    [load] = loads
    if load.mask is not TRUE or isinstance(load, Gather) or load.pointer != result.buffer:
        raise Unsupported("the product is not read in full")
    sums = [r for r in stage.reductions if load in values.ordered(r.children)]
    over = sums[0].over if sums else frozenset[Axis]()
    row = load.index.substituted(dict.fromkeys(over, Index()))
    column = load.index - row
    (rows, columns), (row_stride, column_stride) = result.shape, result.stride
    is_row = row == Index(row.terms) and all(by % row_stride == 0 for _, by in row.terms)
    is_column = column.is_one_to_one and column.axes == over and column.highest == columns - 1
    covers = column_stride == 1 and extent(over) == columns and row.highest < rows * row_stride
    if not (is_row and is_column and covers and _only_summed(stage, load, over)):
        raise Unsupported("the product's rows are not just summed")


def _only_summed(stage: Stage, load: Load, over: frozenset[Axis]) -> bool:
    """Whether all that depends on the load is affine in it, with constant factors, until it is
    summed along its row."""
    affine: set[Value] = {load}
    for value in stage.values:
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
    if value.template in ADDING:
        return True
    is_scaling = value.template == MULTIPLYING or (value.template == DIVIDING and uses[0])
    others = [child for child, used in zip(value.children, uses, strict=True) if not used]
    # A factor from memory may be infinite, and then the elements' signs decide between Inf and NaN.
    varies = any(v.axes or isinstance(v, Load) for v in values.ordered(others))
    return is_scaling and len(others) == 1 and not varies


def _means(region: Region, library: Library) -> LaunchPlan:
    left, right = library_calls.get_factors(library)
    (depth, columns), assembly = right.shape, Assembly(region)
    means = assembly.scratch("float64", depth)
    sizes = {"DEPTH": depth, "COLUMNS": columns}
    along, across = (32, 64) if right.stride[0] == 1 else (2, 1024)
    assembly.launch_template(
        "mean_of_columns",
        {"right": right.buffer, "means": means},
        {**sizes, "DEPTH_STRIDE": right.stride[0], "COLUMN_STRIDE": right.stride[1]},
        {"DEPTH_BLOCK": along, "COLUMN_BLOCK": block_for(columns, 1, across)},
        (cdiv(depth, along),),
        warps=8,
    )
    strides = {"LEFT_STRIDES": left.stride, "RIGHT_STRIDES": right.stride}
    *biases, _, _ = library.operands
    buffers = {"left": left.buffer, "right": right.buffer, "means": means}
    buffers |= {"bias": biases[0].buffer if biases else means, "result": library.result.buffer}
    bias_strides = (0, 0, *library_calls.get_broadcast_strides(biases[0]))[-2:] if biases else None
    assembly.launch_template(
        "mean_of_product",
        buffers,
        sizes | strides | {"BIAS_STRIDES": bias_strides, "RESULT_STRIDE": library.result.stride[0]},
        {"DEPTH_BLOCK": block_for(depth, 32, 1024), "COLUMN_BLOCK": block_for(columns, 32, 1024)},
        (left.shape[0],),
        warps=4,
    )
    return assembly.plan("algebra")


def _joined(first: LaunchPlan, second: LaunchPlan) -> LaunchPlan:
    functions = (plan.source[plan.source.index("@triton.jit") :] for plan in (first, second))
    return replace(first, source=make_module(functions), steps=first.steps + second.steps)
