"""Says what a stage computes, as formulas over its pointers, with no indices or types."""

import ast
import re
from collections.abc import Mapping

from kernelopt.engine.codegen.ir import Stage, values
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import Gather, Load, Op, Value

MAX_LENGTH = 240  # of all formulas together. Past it, the code is easier to read.
RESULT = "result"  # of a library call
FOLDS: dict[Operator | str, str] = {Operator.ADD: "sum", Operator.MAX: "max", Operator.MIN: "min"}
PARTS = {
    "moments": ("mean", "squared_deviations", "count"),
    "softmax": ("max", "sum_of_exp_below_max"),
    "argmax": ("max", "argmax"),
    "argmin": ("min", "argmin"),
}
SPELLINGS = {
    r"\b(tl|tl_math|libdevice|triton_helpers)\.|(?<=sqrt)_rn": "",
    r", PropagateNan\.ALL|\.to\(float32\)": "",
    r"\b(max|min)imum\b": r"\1",
    r"""float\(["'](-?inf|nan)["']\)""": r"\1",
}


def write_formulas(stage: Stage, pointers: Mapping[str, str]) -> list[str]:
    """Return a line such as `out0 = max(0, in0 + in1)` for each store, or none if they are long."""
    names = {buffer: name.replace("_ptr", "") for buffer, name in pointers.items()}
    texts: dict[Value, str] = {}
    for value in stage.nodes:
        texts[value] = _write(value, texts, names)
        if len(texts[value]) > MAX_LENGTH:
            return []
    lines = dict.fromkeys(f"{names[s.pointer]} = {texts[s.value]}" for s in stage.stores)
    telling = [line for line in lines if not line.endswith(f"= {RESULT}")]
    return telling if sum(map(len, telling)) <= MAX_LENGTH else []


def _write(value: Value, texts: Mapping[Value, str], names: Mapping[str, str]) -> str:
    match value:
        case Gather():
            return f"{names.get(value.pointer, 'input')}[{texts[value.offset]}]"
        case Load():
            return names.get(value.pointer, "input")
        case Op():
            return _write_op(value, [texts[argument] for argument in value.arguments])
        case values.Part(of=reduce):
            function = PARTS.get(reduce.kind, (reduce.kind,))[value.slot]
            return f"{function}({texts[reduce.arguments[0]]})"
        case values.Scan():
            return f"{'cumsum' if value.operator == '+' else 'cumprod'}({texts[value.argument]})"
        case values.BoundsCheck():
            return texts[value.index]
        case values.IndexExpr(index=index):
            return "index" if index.terms else str(index.constant)
        case values.NotNegative():
            return "inside"
    return ""


def _write_op(value: Op, arguments: list[str]) -> str:
    operator = value.operator
    if any(isinstance(argument, values.Variable) for argument in value.arguments):
        return RESULT
    if operator is Operator.CAST or (operator is Operator.MUL and arguments[1] == "1.0"):
        return arguments[0]
    if operator is Operator.AND and arguments[0] == arguments[1]:
        return arguments[0]
    if operator is Operator.WHERE and arguments[0] == "inside" and not value.arguments[2].axes:
        return arguments[1]  # the rest is padding
    if (function := FOLDS.get(operator)) and value.arguments[0] is not value.arguments[1]:
        # Two different values that read alike are terms of a window.
        start = f"window_{function}("
        terms = {it[len(start) : -1] if _is_call(it, start) else it for it in arguments}
        if len(terms) == 1:
            return f"{start}{terms.pop()})"
    text = value.literal or value.render([f"({argument})" for argument in arguments])
    for pattern, spelling in SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return ast.unparse(ast.parse(text))


def _is_call(text: str, start: str) -> bool:
    return text.startswith(start) and isinstance(ast.parse(text, mode="eval").body, ast.Call)
