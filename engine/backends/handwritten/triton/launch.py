"""Edits one `kernel[grid](…)`, so that it takes other values where a flag is set."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import libcst as cst

from kernelopt.engine.backends.handwritten.edits.cst_lists import append_item
from kernelopt.engine.backends.handwritten.rows import formulas
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import Edit
from kernelopt.engine.gates.verdicts import Refusal

Options = list[tuple[str, str]]  # a flag, and the text that stands in where it is set


@dataclass(frozen=True)
class Choice:
    flag: str
    kernel: Kernel
    edit: Edit
    sibling: str | None = None  # launched in the kernel's place
    variable: str = ""  # holds the row count, if the edit has a range

    @property
    def grid(self) -> str:
        rows = self.edit.rows
        return formulas.rename((rows and rows.grid) or repr(self.edit.grid), self.variable)


def edit_call(text: str, choices: Sequence[Choice], newline: str) -> str:
    config = cst.PartialParserConfig(default_newline=newline)
    call = cst.ensure_type(cst.parse_expression(text, config), cst.Call)
    subscript = cst.ensure_type(call.func, cst.Subscript)
    printer = cst.Module([], default_newline=newline)
    code = printer.code_for_node

    def parsed(text: str) -> cst.BaseExpression:
        return cst.parse_expression(text, config)

    if options := [(c.flag, it) for c in choices if (it := _callee(c))]:
        callee = parsed(f"({_chain(options, code(subscript.value))})")
        subscript = subscript.with_changes(value=callee)
    if options := [(c.flag, c.grid) for c in choices if c.edit.grid]:
        grid = "".join(map(code, subscript.slice))
        if subscript.slice[1:]:
            grid = f"({', '.join(code(element.slice) for element in subscript.slice)})"
        elif isinstance(subscript.slice[0].comma, cst.Comma):
            grid = f"({grid})"
        index = cst.SubscriptElement(cst.Index(parsed(_chain(options, grid))))
        subscript = subscript.with_changes(slice=[index])
    replaced, switches, extra = _plan_arguments(choices, [code(a.value) for a in call.args])
    arguments = list(call.args)
    for position, options in replaced.items():
        old = arguments[position]
        chain = _chain(options, code(old.value))
        arguments[position] = old.with_changes(value=parsed(f"({chain})" if old.star else chain))
    added = [f"{name}={_chain(options, off)}" for (name, off), options in switches.items()]
    added += [f"**({_chain(extra, '{}')})"] if extra else []
    for each in added:
        arguments = append_item(arguments, cst.ensure_type(parsed(f"f({each})"), cst.Call).args[0])
    return code(call.with_changes(func=subscript, args=arguments))


def _chain(options: Options, otherwise: str) -> str:
    return "".join(f"{text} if {flag} else " for flag, text in options) + otherwise


def _callee(choice: Choice) -> str | None:
    """Return what to launch instead, if anything. It bypasses an autotuner, which would retune."""
    site, (callee, _) = choice.kernel.site, syntax.split_launch(choice.kernel.launch)
    flags = syntax.find_guard_flags(choice.kernel.launcher)
    kernel = _parenthesize(ast.unparse(syntax.strip_edits(callee, flags)))
    if not choice.sibling:
        return site.without_tuner and site.without_tuner.format(kernel)
    if not site.derived:
        return choice.sibling
    heuristics = f"{kernel}.fn" if site.without_tuner == "{0}.fn" else kernel
    return f"triton.heuristics({heuristics}.values)({choice.sibling})"


def _plan_arguments(
    choices: Sequence[Choice], texts: Sequence[str]
) -> tuple[dict[int, Options], dict[tuple[str, str], Options], Options]:
    """Return the arguments to replace by position, the rewrites' switches, and new keywords."""
    replaced: dict[int, Options] = defaultdict(list)
    switches: dict[tuple[str, str], Options] = defaultdict(list)
    extra: Options = []
    has_sibling = any(choice.sibling for choice in choices)  # its signature lacks the switches
    for choice in choices:
        launch, rewrite = choice.kernel.launch, REWRITES.get(choice.edit.rewrite or "")
        nodes: list[ast.expr | ast.keyword] = [*launch.args, *launch.keywords]
        nodes.sort(key=lambda node: (node.lineno, node.col_offset))
        merged: dict[int | None, list[str]] = defaultdict(list)
        for name, value in (choice.kernel.site.chosen | choice.edit.settings).items():
            node = _find_argument(choice.kernel, name)
            if rewrite and name == rewrite.switch.name and not has_sibling:
                switches[name, repr(rewrite.switch.off)].append((choice.flag, repr(value)))
            elif node is None or (isinstance(node, ast.keyword) and node.arg is None):
                merged[nodes.index(node) if node else None].append(f'"{name}": {value!r}')
            else:
                replaced[nodes.index(node)].append((choice.flag, repr(value)))
        for position, items in merged.items():
            base = [] if position is None else [f"**{_parenthesize(texts[position])}"]
            option = (choice.flag, f"{{{', '.join([*base, *items])}}}")
            (extra if position is None else replaced[position]).append(option)
    return replaced, switches, extra


def _parenthesize(text: str) -> str:
    return text if text.replace(".", "").isidentifier() else f"({text})"


def _find_argument(kernel: Kernel, name: str) -> ast.expr | ast.keyword | None:
    """Return the part of the launch that gives this parameter or option its value."""
    facts, flags = {"{}": "{}", **dict(kernel.site.facts)}, syntax.find_guard_flags(kernel.launcher)

    def unpacked(node: ast.expr) -> Any:
        """Return the keys of a `**mapping`, or the items of a `*sequence`."""
        literal = ast.parse(facts[ast.unparse(syntax.strip_edits(node, flags))], mode="eval").body
        return literal.elts if isinstance(literal, ast.Tuple) else ast.literal_eval(literal)

    for keyword in kernel.launch.keywords:
        if name in ([keyword.arg] if keyword.arg else unpacked(keyword.value)):
            return keyword
    position = 0
    for node in kernel.launch.args:
        count = len(unpacked(node.value)) if isinstance(node, ast.Starred) else 1
        if name in kernel.site.parameters[position : position + count]:
            if isinstance(node, ast.Starred):
                raise Refusal("contract", f"{name} is given inside `{ast.unparse(node)}`")
            return node
        position += count
    return None
