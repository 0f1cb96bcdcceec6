"""Takes edits out of a user's file again, with all that only they needed."""

import ast
import re
from collections.abc import Collection

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.backends.handwritten.edits import guards, helpers, style
from kernelopt.engine.backends.handwritten.edits.cst_lists import DropArgument, remove_item
from kernelopt.engine.backends.handwritten.edits.guards import Guard
from kernelopt.engine.backends.handwritten.edits.splices import File
from kernelopt.engine.backends.handwritten.edits.switches import SWITCHES, Switch
from kernelopt.engine.core import syntax


def remove(source: str, positions: Collection[int]) -> str:
    """Return the file without the guards at these positions among `guards.find`'s."""
    text = source
    for position in sorted(positions, reverse=True):
        guard = guards.find("", text)[position]
        text = _remove_pin(guard) if guard.kind == "helion" else _remove_guard(guard)
    return style.keep(source, _remove_unused_imports(source, helpers.install(text)))


def only_removes(before: str, after: str) -> bool:
    """Tell whether `after` is `before` with some edits removed, and nothing else changed."""

    def blank(text: str) -> str:
        return re.sub(r"""fingerprint=["'][0-9a-f-]+["']""", "", text)

    def identity(guard: Guard) -> object:
        return guard.function, guard.flag, blank(ast.unparse(guard.call))

    kept = {identity(guard) for guard in guards.find("", after)}
    gone = [at for at, guard in enumerate(guards.find("", before)) if identity(guard) not in kept]
    return bool(gone) and blank(remove(before, gone)) == blank(after)


def _remove_pin(guard: Guard) -> str:
    file, call = File(guard.source), guard.call
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Call) and node.func is call:
            return file.apply([file.replace(node, file.read(node.args[0]))])
    return file.apply([file.delete_lines(call.lineno, call.end_lineno or 0)])


def _remove_guard(guard: Guard) -> str:
    file, launch = File(guard.source), guard.launch
    if launch is None or not (statement := _find_untouched_assignment(file, guard, launch)):
        # A person has built on its answer, so only that changes.
        text = file.apply([file.replace(guard.call, "False")])
        return _remove_unused(text, ast.unparse(guard.call.func))
    given = file.read(launch)
    folded = _edit_call(given, _Fold(guard.flag or ""), file.newline)
    folded = _edit_call(folded, DropArgument(m.Arg(m.Dict([]), star="**")), file.newline)
    text = file.apply([file.replace(statement, ""), file.replace(launch, folded)])
    for switch in (each for each in SWITCHES if each.name in given):
        text = _remove_rewrite(text, guard, switch)
    for name in filter(None, (guard.sibling, ast.unparse(guard.call.func))):
        text = _remove_unused(text, name)
    return text


def _find_untouched_assignment(file: File, guard: Guard, launch: ast.Call) -> ast.stmt | None:
    """Return `flag = guard(…)` if it has its lines to itself, and only the launch reads it."""
    owners = (node for _, node in syntax.find_functions(file.tree))
    function = next(node for node in owners if guard.call in ast.walk(node))
    statement = next(n for n in ast.walk(function) if getattr(n, "value", None) is guard.call)
    assert isinstance(statement, ast.Assign)
    tests = {node.test for node in ast.walk(launch) if isinstance(node, ast.IfExp)}
    uses = {node for node in ast.walk(function) if getattr(node, "id", None) == guard.flag}
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
    on_its_lines = [n for n in ast.walk(function) if isinstance(n, ast.stmt) and n.lineno in lines]
    is_level = file.lines[launch.lineno - 1][: statement.col_offset].isspace()
    is_plain = uses - tests == {*statement.targets} and on_its_lines == [statement] and is_level
    return statement if is_plain else None


def _edit_call(text: str, transformer: cst.CSTTransformer, newline: str) -> str:
    call = cst.parse_expression(text, cst.PartialParserConfig(default_newline=newline))
    edited = cst.ensure_type(call.visit(transformer), cst.Call)
    return cst.Module([], default_newline=newline).code_for_node(edited)


class _Fold(cst.CSTTransformer):
    """This turns `a if flag else b` into `b`."""

    def __init__(self, flag: str) -> None:
        self._flag = flag

    def leave_IfExp(self, original_node: cst.IfExp, updated_node: cst.IfExp) -> cst.BaseExpression:
        if not m.matches(updated_node.test, m.Name(self._flag)):
            return updated_node
        rest = updated_node.orelse
        atoms = (cst.Name, cst.Attribute, cst.Dict, cst.Call, cst.Subscript)
        if isinstance(rest, atoms) or rest.lpar:
            return rest
        return rest.with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar)


def _remove_rewrite(source: str, guard: Guard, switch: Switch) -> str:
    """Undo a rewrite. It stays, switched off, if anything else has come to use its switch."""
    file = File(source)
    kernel = syntax.find_function(file.tree, guard.kernel)
    launcher = syntax.find_function(file.tree, guard.function)
    mentions = sum(getattr(node, "id", None) == guard.kernel for node in ast.walk(file.tree))
    if not kernel or not launcher or guard.index is None or mentions > 1:
        return source
    call = syntax.find_launches(launcher)[guard.index]
    off = m.Arg(m.Name(str(switch.off)) | m.Integer(str(switch.off)), m.Name(switch.name))
    launch = _edit_call(file.read(call), DropArgument(off), file.newline)
    if kernel.col_offset or switch.name in launch:
        return source
    module = cst.parse_module(file.read(kernel))
    plain = module.visit(switch.undo)
    signature = cst.ensure_type(plain.body[0], cst.FunctionDef).params
    parameter = next((p for p in signature.params if p.name.value == switch.name), None)
    if parameter is None or plain.code == module.code:
        return source
    plain = plain.with_deep_changes(signature, params=remove_item(signature.params, parameter))
    if m.findall(plain, m.Name(switch.name)):
        return source
    return file.apply([file.replace(call, launch), file.replace(kernel, plain.code)])


def _remove_unused(source: str, name: str) -> str:
    """Delete a function that kernelopt added, with its note, once nothing names it."""
    file = File(source)
    function = syntax.find_function(file.tree, name)
    if function is None or function not in file.tree.body or name in syntax.find_names(file.tree):
        return source
    above = file.lines[syntax.first_line(function) - 2]
    return file.apply([file.delete(function, comments=above.startswith(b"# Stands in for "))])


def _remove_unused_imports(before: str, after: str) -> str:
    file = File(after)
    unused = syntax.find_names(File(before).tree) - syntax.find_names(file.tree)
    added = {f"import {name}" for name in unused & {"torch", "triton"}}
    lines = (number for number, line in enumerate(file.lines, 1) if line.decode().rstrip() in added)
    starts = {node.lineno for node in file.tree.body}
    return file.apply([file.delete_lines(line, line) for line in lines if line in starts])
