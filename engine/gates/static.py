"""Gate 1 checks a candidate's source and its compiled form. Each check raises `Refusal`."""

import ast
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelopt.engine.core import codec
from kernelopt.engine.core.matches import Launch
from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.plan import (
    MULTIPROCESSORS,
    Argument,
    LaunchPlan,
    Region,
    Scratch,
    Step,
    count_scratch_bytes,
    evaluate,
)
from kernelopt.engine.core.protocol import ExecutionTrace
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import allowlist
from kernelopt.engine.gates.verdicts import Refusal

MAX_GRID = (2**31 - 1, 65535, 65535)
INT32_LIMIT = 2**31
OPTIONS = {
    *("num_warps", "num_stages", "maxnreg"),
    *("debug", "sanitize_overflow", "enable_fp_fusion", "enable_reflect_ftz"),
}
# The runtime's launcher is generated code, in which these names are taken.
RESERVED = re.compile(
    r"[pn]\d*|step\d+|scratch\d+|stream|device|torch|cdiv|allocate|descriptor|call(_library)?"
    r"|empty|arena|multiprocessors"
)

TRITON_TYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "i32",
    "int16": "i16",
    "int8": "i8",
    "uint8": "u8",
    "bool": "i1",
}
IR_TYPES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
SIGNIFICANT_BITS = {"f64": 53, "f32": 24, "f16": 11, "tf32": 11, "bf16": 8}
_WIDE = {"f32", "f64"}


def check_plan(region: Region, plan: LaunchPlan) -> None:
    """Check a plan against its region's contract, before anything imports its source."""
    tree = allowlist.parse(plan.source)
    allowlist.check_generated(tree)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    try:
        _check_library(region, plan)
        _check_scratch(region, plan)
        for step in plan.steps:
            if step.kernel not in functions:
                raise Refusal("contract", f"the source has no kernel {step.kernel}")
            _check_step(region, plan, step, functions[step.kernel])
    except ValueError as error:
        raise Refusal("contract", str(error)) from None
    allowlist.check_special_calls(plan.source, region.baseline.source)


def check_memory(region: Region, plan: LaunchPlan, peak_bytes: int, growth: float) -> None:
    """Refuse oversized scratch early, so that a leaner plan wins. Gate 4 measures the true peak."""
    if (needed := count_scratch_bytes(plan, region.size_names)) > growth * peak_bytes:
        share = f"{needed / peak_bytes:.0%} of the call's peak memory"
        raise Refusal("scratch", f"its scratch is {share}, and max-memory-growth is {growth:.0%}")


def list_pointers(region: Region) -> list[Argument]:
    """Return the pointer arguments of the region's own launches and of its library call."""
    given = [a for step in region.baseline.steps for a in step.arguments if a.is_pointer]
    for view in region.library.views if region.library else ():
        given.append(Argument("", f"*{TRITON_TYPES.get(view.dtype)}", view.buffer, view.is_aligned))
    return given


def pointer_argument(
    region: Region, scratch: Sequence[Scratch], buffer: str, name: str
) -> Argument:
    """Return a parameter called `name` for one of the region's pointers or a scratch buffer."""
    own = [Argument("", f"*{TRITON_TYPES[s.dtype]}", s.name, True) for s in scratch]
    return replace(next(a for a in (*own, *list_pointers(region)) if a.value == buffer), name=name)


def _check_library(region: Region, plan: LaunchPlan) -> None:
    """Allow a plan to replace the region's own library call, or repeat it in other layouts."""
    own, new = region.library, plan.library
    if not own:
        if new or plan.scheme:
            raise Refusal("library", "the region has no library call to take over")
        return
    if plan.scheme == "split-fp16" and own.result.dtype != "float32":
        raise Refusal("precision", "only an fp32 call can be computed as fp16x3")
    if new:
        old_call, new_call = (
            codec.encode([c.function, c.arguments, c.keywords, [v.shape for v in c.operands]])
            for c in (own, new)
        )
        if old_call != new_call or not re.fullmatch(r"scratch\d+", new.result.buffer):
            raise Refusal("library", f"it calls {new.function} in another way than the original")
        for view in new.operands:
            argument = Argument(view.buffer, f"*{TRITON_TYPES.get(view.dtype)}", view.buffer)
            _check_pointer(region, plan, argument, stores=False)


def _check_scratch(region: Region, plan: LaunchPlan) -> None:
    for scratch in plan.scratch:
        if not re.fullmatch(r"scratch\d+", scratch.name) or scratch.dtype not in TRITON_TYPES:
            raise Refusal("contract", f"{scratch.name} of {scratch.dtype} is no scratch buffer")
        evaluate(scratch.numel, region.size_names)
    had = Counter(b.dtype for b in region.buffers if b.is_written and not b.is_output)
    allowed = [region.library and region.library.result.dtype]
    allowed += ["float16"] if plan.scheme == "split-fp16" else []
    for dtype in Counter(scratch.dtype for scratch in plan.scratch) - had:
        if dtype in ("float16", "bfloat16") and dtype not in allowed:
            raise Refusal("precision", f"it rounds to {dtype} a value that the original does not")


def _check_step(region: Region, plan: LaunchPlan, step: Step, function: ast.FunctionDef) -> None:
    parameters = [parameter.arg for parameter in function.args.args]
    passed = [argument.name for argument in step.arguments]
    expected = [parameter for parameter in parameters if parameter not in step.constants]
    if passed != expected or step.constants.keys() - parameters:
        raise Refusal("contract", f"{step.kernel} takes {parameters}, and is given {passed}")
    if odd := set(step.options) - OPTIONS or set(filter(RESERVED.fullmatch, step.constants)):
        raise Refusal("contract", f"{step.kernel} may not set {min(odd)}")
    names = {**region.size_names, **step.constants}
    check_grid(step.kernel, [evaluate(axis, {**names, MULTIPROCESSORS: 1}) for axis in step.grid])
    stored = _find_stored_pointers(function)
    for argument in step.arguments:
        if argument.rows:
            _check_descriptor(region, plan, argument, argument.name in stored)
        elif argument.is_pointer:
            _check_pointer(region, plan, argument, argument.name in stored)
        elif evaluate(argument.value, names) % 16 and argument.divisible:
            raise Refusal("alignment", f"{argument.name} is declared a multiple of 16, and is not")


def check_grid(kernel: str, grid: Sequence[int]) -> None:
    for axis, (size, limit) in enumerate(zip(grid, MAX_GRID, strict=True)):
        if not 0 <= size <= limit:
            raise Refusal("grid", f"axis {axis} of {kernel} is {size:,}; the limit is {limit:,}")


def _find_stored_pointers(function: ast.FunctionDef) -> set[str]:
    """Return the names in each store's address, and the descriptors that are stored through."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    stores = (call for call in calls if re.match(r"\w+\.(store|atomic_)", ast.unparse(call.func)))
    targets = (
        target
        for call in stores
        for target in (call.args[:1] if ast.unparse(call.func).startswith("tl.") else [call.func])
    )
    return {
        name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)
    }


def _check_pointer(region: Region, plan: LaunchPlan, argument: Argument, stores: bool) -> None:
    scratch = {s.name: f"*{TRITON_TYPES[s.dtype]}" for s in plan.scratch}
    if call := plan.library:
        scratch[call.result.buffer] = f"*{TRITON_TYPES.get(call.result.dtype)}"
    originals = [given for given in list_pointers(region) if given.value == argument.value]
    expected = originals[0].type if originals else scratch.get(argument.value)
    if argument.type != expected:
        raise Refusal("contract", f"{argument.value} is {expected}, not {argument.type}")
    if not originals:
        return
    if argument.divisible and not any(original.divisible for original in originals):
        raise Refusal("alignment", f"nothing promises that {argument.name} is 16-byte aligned")
    if stores and not region.get_buffer(argument.value).is_written:
        raise Refusal("mutation", f"it stores to {argument.name}, which the original only reads")


def _check_descriptor(region: Region, plan: LaunchPlan, argument: Argument, stores: bool) -> None:
    """Check it as an aligned pointer, and require a matrix that ends within its buffer."""
    if not (kind := re.fullmatch(r"tensordesc<(\w+)\[\d+, \d+\]>", argument.type)):
        raise Refusal("contract", f"{argument.name} has rows, and is no descriptor")
    _check_pointer(region, plan, replace(argument, type=f"*{kind[1]}", divisible=True), stores)
    room = {scratch.name: evaluate(scratch.numel, region.size_names) for scratch in plan.scratch}
    for at, pointer in enumerate(region.pointers):
        room[f"p{at}"] = region.buffers[pointer.buffer].numel - pointer.offset
    described = math.prod(evaluate(str(size), region.size_names) for size in argument.rows or ())
    if described > room.get(argument.value, 0):
        raise Refusal("contract", f"{argument.name} describes more than {argument.value} holds")


def check_binaries(
    region: Region,
    binaries: Sequence[Binary],
    original: Sequence[Binary],
    plan: LaunchPlan | None = None,
) -> None:
    """Refuse races, overflow and lower precision, from the IR, which shows Triton's defaults."""
    stored = {IR_TYPES.get(buffer.dtype, "") for buffer in region.buffers if buffer.is_written}
    narrowings = {kind for binary in original for kind in binary.narrowings} | stored
    arithmetic = {kind for binary in original for kind in binary.arithmetic + binary.dots}
    # A dot of 16-bit inputs loses nothing: their products are exact in fp32. A library call's
    # factors keep their own type, whatever else its region reads or stores.
    factors = region.library.operands if region.library else region.buffers
    operands = {IR_TYPES.get(factor.dtype, "") for factor in factors} | arithmetic
    if region.library and region.library.allows_tf32:
        operands.add("tf32")
    if plan and plan.scheme == "split-fp16":  # compensated, and judged by gate 2 like any other
        narrowings.add("f16")
        operands.add("f16")
    is_wide = region.library or any(binary.wide_offsets for binary in original)
    largest = max(buffer.numel for buffer in region.buffers) if is_wide else 0
    for binary in binaries:
        _check_binary(binary, original, narrowings | {"f64"}, arithmetic | _WIDE, operands | _WIDE)
    if largest > INT32_LIMIT and not any(binary.wide_offsets for binary in binaries):
        raise _overflow(binaries[0], largest)


def check_edited(binary: Binary, original: Binary) -> None:
    """Check an edited hand-written kernel, which is held to its original's precision."""
    _check_compiled(original)
    arithmetic, dots = {*original.arithmetic, *_WIDE}, {*original.dots, *_WIDE}
    _check_binary(binary, [original], {*original.narrowings, "f64"}, arithmetic, dots)


def check_form(launches: Sequence[Launch]) -> None:
    """Check the source and the grids of the kernels that a graph rule's form launches."""
    for launch in launches:
        tree = allowlist.parse(launch.source)
        allowlist.check_generated(tree)
        allowlist.check_no_waiting(tree)
        allowlist.check_special_calls(launch.source, "")
        check_grid(launch.step.kernel, [*map(int, launch.step.grid)])


def check_stand_in(launch: Launch, stock: Launch) -> None:
    """Check an agent's kernel for a form, which may only add constants to the rule's parameters."""
    check_form([launch])
    ours, theirs = map(_list_parameters, (launch, stock))
    added = ours[len(theirs) :]
    if ours[: len(theirs)] != theirs or not all(is_constant for _, is_constant in added):
        detail = f"it must have {stock.step.kernel}'s parameters, and may add only tl.constexpr"
        raise Refusal("contract", detail)
    # Triton would also take a constant for the compiler's option of that name. All are lower case.
    constants = {name for name, is_constant in ours if is_constant and name.isupper()}
    changed = {name for name, _ in launch.step.constants.items() - stock.step.constants.items()}
    if odd := changed - constants or {name for name, _ in added} - changed:
        raise Refusal(
            "contract", f"{min(odd)} must be a tl.constexpr in capitals that `configure` sets"
        )


def _list_parameters(launch: Launch) -> list[tuple[str, bool]]:
    """Return the kernel's parameters, each with whether it is a constant."""
    functions = (it for it in ast.parse(launch.source).body if isinstance(it, ast.FunctionDef))
    if not (found := [it for it in functions if it.name == launch.step.kernel]):
        raise Refusal("contract", f"the source has no kernel {launch.step.kernel}")
    return [(it.arg, bool(it.annotation)) for it in found[-1].args.args]


def check_form_binaries(
    launches: Sequence[Launch], binaries: Sequence[Binary], float_types: Collection[str]
) -> None:
    """Check a form's kernels, which may round to and multiply in the match's own types."""
    allowed = {IR_TYPES.get(dtype, dtype) for dtype in float_types} | _WIDE
    for launch, binary in zip(launches, binaries, strict=True):
        _check_binary(binary, [], allowed, allowed, allowed)
        if (largest := max(launch.spans.values())) > INT32_LIMIT and not binary.wide_offsets:
            raise _overflow(binary, largest)


def check_submission(
    reference: ExecutionTrace, candidate: ExecutionTrace, binaries: Sequence[Binary]
) -> None:
    """Check a submission. No type may be narrower than the narrowest that the reference uses."""
    used = [IR_TYPES.get(dtype, dtype) for dtype in reference.float_types]
    narrowest = min((SIGNIFICANT_BITS.get(kind, 0) for kind in used), default=0)
    allowed = {*used, *(kind for kind, bits in SIGNIFICANT_BITS.items() if bits >= narrowest)}
    for dtype in candidate.float_types:
        if IR_TYPES.get(dtype, dtype) not in allowed:
            raise Refusal("precision", f"its host code uses {dtype}, and the reference does not")
    if candidate.tf32_allowed and not reference.tf32_allowed and "tf32" not in allowed:
        raise Refusal("precision", "it makes a library call in TF32, and the reference does not")
    dots = allowed | ({"tf32", "tf32x3"} if reference.tf32_allowed or "tf32" in allowed else set())
    for launch, binary in zip(candidate.launches, binaries, strict=True):
        check_grid(binary.kernel, [int(axis) for axis in launch.job.step.grid])
        _check_binary(binary, [], allowed, binary.arithmetic, dots)  # any arithmetic is allowed
        if launch.largest_numel > INT32_LIMIT and not binary.wide_offsets:
            raise _overflow(binary, launch.largest_numel)


def _check_compiled(binary: Binary) -> None:
    if binary.error:
        raise Refusal("compile", f"{binary.kernel}: {binary.error}")


def _check_binary(
    binary: Binary,
    original: Sequence[Binary],
    narrowings: Collection[str],
    arithmetic: Collection[str],
    dots: Collection[str],
) -> None:
    """Refuse a compile error, a new race, or a type that is not listed for that kind of use."""
    _check_compiled(binary)
    # Where the original's programs collide too, their values must be equal after all.
    if binary.colliding_axes and not any(each.colliding_axes for each in original):
        programs = f"{binary.kernel}'s programs along axis {binary.colliding_axes[0]} of its grid"
        raise Refusal("race", f"{programs} store different values in the same place")
    for verb, kinds, allowed in (
        ("rounds to", binary.narrowings, narrowings),
        ("computes in", binary.arithmetic, arithmetic),
        ("multiplies in", binary.dots, dots),
    ):
        for kind in (kind for kind in kinds if kind not in allowed):
            hint = ' (give tl.dot input_precision="ieee")' if kind == "tf32" else ""
            detail = f"{binary.kernel} {verb} {kind}, and the original does not{hint}"
            raise Refusal("precision", detail)


def _overflow(binary: Binary, numel: int) -> Refusal:
    return Refusal("overflow", f"{binary.kernel} indexes {numel:,} elements with 32-bit offsets")


def passed(capability: int) -> Verdict:
    reason = f"compiles for sm_{capability}, with the contract kept and no precision lowered"
    return Verdict("static", "passed", reason)
