"""Pairs a Triton kernel's source with one recorded launch of it."""

import ast
from dataclasses import dataclass, replace

from kernelopt.engine.backends.handwritten.edits.splices import parse
from kernelopt.engine.core import syntax
from kernelopt.engine.core.plan import Step
from kernelopt.engine.core.recording import Case, LaunchExpression


@dataclass(frozen=True)
class Kernel:
    """A kernel is a jit function's syntax, with the values and the syntax of one launch."""

    step: Step
    site: LaunchExpression
    launch: ast.Call
    launcher: ast.FunctionDef
    module: ast.Module  # the launcher's file
    tree: ast.FunctionDef | None  # None: it is defined in another file

    @staticmethod
    def of(source: str, case: Case) -> "Kernel":
        launch, module = case.launch, parse(source)
        function = syntax.find_function(module, case.call.function)
        assert launch.step and launch.site and function
        is_local = launch.path == case.call.path
        tree = syntax.find_function(module, launch.kernel) if is_local else None
        call = syntax.find_launches(function)[launch.site.index]
        step = launch.step
        if tree:  # a stale rewrite's switch was recorded, and has been taken out since
            taken = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
            step = replace(step, constants={k: v for k, v in step.constants.items() if k in taken})
        return Kernel(step, launch.site, call, function, module, tree)

    @property
    def name(self) -> str:
        return self.step.kernel

    @property
    def grid(self) -> tuple[int, ...]:
        x, y, z = map(int, self.step.grid)
        return (x, y, z) if z > 1 else (x, y) if y > 1 else (x,)

    @property
    def warps(self) -> int:
        return self.step.options.get("num_warps", 4)

    @property
    def pointers(self) -> set[str]:
        """Return the pointer parameters, including optional ones that this launch leaves out."""
        absent = {name for name, value in self.step.constants.items() if value is None}
        return absent | {argument.name for argument in self.step.arguments if argument.is_pointer}

    @property
    def jit_decorator(self) -> ast.expr | None:
        last = self.tree.decorator_list[-1:] if self.tree else []
        return next((node for node in last if "jit" in ast.unparse(node).partition("(")[0]), None)

    @property
    def is_rewritable(self) -> bool:
        """Tell whether the launch plainly names a jit function in its own file."""
        is_named = ast.unparse(syntax.split_launch(self.launch)[0]) == self.name
        return is_named and self.tree in self.module.body and self.jit_decorator is not None

    @property
    def can_gain_a_switch(self) -> bool:
        """Tell whether this is its only launch. torch.compile needs all to pass a new parameter."""
        named = (node for node in ast.walk(self.module) if isinstance(node, ast.Name))
        return self.is_rewritable and sum(node.id == self.name for node in named) == 1

    def value(self, name: str) -> int | None:
        """Return an integer parameter's value in this launch."""
        given = {a.name: int(a.value) for a in self.step.arguments if a.value.isdigit()}
        found = (given | self.step.constants).get(name)
        return found if type(found) is int else None
