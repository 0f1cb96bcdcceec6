"""Each cheaper activation beside Inductor's formula, on all 65,536 inputs of each 16-bit type.

The emitted code runs in torch, in fp32. A GPU's own exp2 and division are within 2 ulp of that.
"""

from types import SimpleNamespace

import pytest
import torch

from kernelopt.engine.codegen.ir import Axis, Stage, Store, values
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, number, op
from kernelopt.engine.codegen.passes.activations import use_fast_math
from kernelopt.engine.core.plan import Buffer

INDEX = Axis("x", 2**16).index
X, ONE = Load("p0", INDEX, TRUE, "0.0"), number(1.0)


def times(*factors):
    return values.fold_pairwise(Operator.MUL, factors)


def plus(left, right):
    return op("{0} + {1}", left, right)


ERF = op("libdevice.erf({0})", times(X, number(0.7071067811865476)))
CUBIC = times(plus(X, times(X, X, X, number(0.044715))), number(0.7978845608028654))
TANH = op("libdevice.tanh({0})", CUBIC)
FORMULAS = {
    "gelu": times(times(X, number(0.5)), plus(ERF, ONE)),
    "gelu in another order": times(times(plus(ERF, ONE), number(0.5)), X),
    "gelu by tanh": times(times(X, number(0.5)), plus(TANH, ONE)),
    "slope of tanh": op("{0} - {1}", ONE, times(TANH, TANH)),
    "silu": op("{0} / {1}", X, plus(op("libdevice.exp({0})", op("-{0}", X)), ONE)),
    "sigmoid": op("tl.sigmoid({0})", X),
    "exp": op("libdevice.exp({0})", X),
}


def computed(formula, x):
    names = {name: getattr(torch, name) for name in ("abs", "where", "exp2", "sigmoid")}
    names["minimum"] = lambda a, b: a.clamp(max=b)
    tl = SimpleNamespace(**names, float32=x.dtype, full=lambda _, v, t: torch.tensor(v, dtype=t))
    libdevice = SimpleNamespace(
        erf=torch.erf,
        tanh=torch.tanh,
        exp=torch.exp,
        fast_dividef=lambda a, b: a * torch.where(b.abs() > 2.0**126, 0, 1 / b),
    )
    known = {X: x, TRUE: None}
    for value in (value for value in values.toposort([formula]) if value not in known):
        arguments = [known[each] for each in value.arguments]
        text = value.render([f"a[{at}]" for at in range(len(arguments))])
        known[value] = eval(text, {"tl": tl, "libdevice": libdevice, "a": arguments})
    return known[formula]


def cheaper(formula, *stored):
    outputs = [Buffer(dtype, 2**16, False, True, True) for dtype in stored]
    return use_fast_math(Stage((Store("p1", INDEX, formula),)), outputs).stores[0].value


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FORMULAS)
def test_the_error_is_inductors_on_every_input(name, dtype):
    formula, kind = FORMULAS[name], getattr(torch, dtype)
    rewritten = cheaper(formula, dtype)
    assert rewritten is not formula
    x = torch.arange(-(2**15), 2**15).short().view(kind)
    exact = computed(formula, x.double())
    before, after = (computed(each, x.float()).to(kind) for each in (formula, rewritten))
    finite = before.isfinite()
    torch.testing.assert_close(after[~finite], before[~finite], rtol=0, atol=0, equal_nan=True)

    exact = exact[finite]
    was, now = ((each[finite] - exact).abs() for each in (before, after))
    step = torch.finfo(kind).eps * exact.abs().clamp(min=torch.finfo(kind).tiny)
    # Inductor's own 1 + erf and 1 + tanh are off by this much where they cancel.
    cancellation = 2.0**-22 * (exact.abs() < 2.0**-8) * (x[finite].abs() > 1)
    assert (now <= was + step / 16 + cancellation).all()
    scale = step + cancellation
    assert (now / scale).square().mean().sqrt() <= 1.001 * (was / scale).square().mean().sqrt()


@pytest.mark.parametrize("name", FORMULAS)
def test_one_wider_output_keeps_fp32s_accuracy(name):
    formula = FORMULAS[name]
    assert cheaper(formula, "bfloat16", "float32") is cheaper(formula, "float32")
    assert cheaper(formula, "float32") is not cheaper(formula, "bfloat16")
