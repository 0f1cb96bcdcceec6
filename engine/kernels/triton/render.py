"""Writes edits into the user's file. Every byte that an edit has no need to change stays."""

import ast
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import libcst as cst

from kernelopt.engine import codec
from kernelopt.engine.kernels import syntax
from kernelopt.engine.kernels.cases import Case, Edit
from kernelopt.engine.kernels.triton import launch
from kernelopt.engine.kernels.triton.kernel import Kernel, parse
from kernelopt.engine.kernels.triton.launch import Choice
from kernelopt.engine.kernels.triton.lists import appended
from kernelopt.engine.kernels.triton.rewrites import REWRITES

# It stops at the first difference, so that other shapes pay little.
HELPER = '''\
def {name}(gpu, *arguments):
    """Whether a launch is one that kernelopt verified: the same GPU, dtypes, shapes and sizes."""
    if torch.compiler.is_compiling():
        return False
    for value, verified in arguments:
        if isinstance(value, torch.Tensor):
            value = (value.dtype, *value.shape)
        elif verified is float:
            value = type(value)
        elif isinstance(verified, str):
            value = str(value)
        if value != verified:
            return False
    return gpu == (torch.cuda.get_device_name() if torch.cuda.is_initialized() else None)
'''


@dataclass(frozen=True, order=True)
class _Splice:
    start: int  # in bytes, as `ast` counts columns
    end: int
    text: str


def render(source: str, edits: Mapping[Case, Edit], gpu: str | None) -> str:
    file = _File(source)
    sites: dict[ast.Call, list[Choice]] = defaultdict(list)
    for case, edit in edits.items():
        kernel = Kernel.of(source, case)
        sibling = sibling_name(kernel.name, edit) if edit.body else None
        taken = syntax.names(kernel.launcher) | {c.flag for site in sites.values() for c in site}
        sites[kernel.launch].append(Choice(_new_name("tuned", taken), kernel, edit, sibling))
    choices = [choice for site in sites.values() for choice in site]
    helper, splices = _helper(file, min(sites, key=lambda call: call.lineno))
    for call, site in sites.items():
        splices.append(_guards(file, call, site, helper, gpu))
        start, end = file.span(call)
        splices.append(
            _Splice(start, end, launch.edited(file.text(start, end), site, file.newline))
        )
    splices += _rewritten(file, choices)
    splices += {_sibling(file, choice) for choice in choices if choice.sibling}
    needs_triton = any("triton.heuristics(" in splice.text for splice in splices)
    splices += _imports(file, ["torch", "triton"] if needs_triton else ["torch"])
    return file.spliced(splices)


def sibling_name(kernel: str, edit: Edit) -> str:
    return f"{kernel}_{codec.digest(edit.body)[:4]}"


def _new_name(stem: str, taken: set[str]) -> str:
    names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


class _File:
    def __init__(self, source: str) -> None:
        self.source, self.tree = source, parse(source)
        self._bytes = source.encode()
        self.lines = self._bytes.splitlines(keepends=True)
        self.newline = "\r\n" if self.lines[0].endswith(b"\r\n") else "\n"

    def offset(self, line: int) -> int:
        mark = 3 if line == 1 and self.source.startswith("\ufeff") else 0
        return mark + sum(map(len, self.lines[: line - 1]))

    def span(self, node: ast.expr) -> tuple[int, int]:
        end = self.offset(node.end_lineno or 0) + (node.end_col_offset or 0)
        return self.offset(node.lineno) + node.col_offset, end

    def text(self, start: int, end: int) -> str:
        return self._bytes[start:end].decode()

    def above(self, node: ast.stmt, text: str) -> _Splice:
        """Also above the comments that belong to it."""
        line = syntax.first_line(node)
        floor = max(
            (
                n.end_lineno or 0
                for n in ast.walk(self.tree)
                if isinstance(n, ast.Constant) and n.lineno < line
            ),
            default=0,
        )
        while line - 1 > max(floor, 2) and self.lines[line - 2].lstrip().startswith(b"#"):
            line -= 1
        return self.before_line(line, text)

    def without(self, node: ast.stmt) -> _Splice:
        """Nor the blank lines after it."""
        last = node.end_lineno or 0
        while last < len(self.lines) and not self.lines[last].strip():
            last += 1
        return _Splice(self.offset(node.lineno), self.offset(last + 1), "")

    def before_line(self, line: int, text: str) -> _Splice:
        if line > len(self.lines) and not self.lines[-1].endswith(b"\n"):
            text = "\n" + text
        return _Splice(self.offset(line), self.offset(line), text.replace("\n", self.newline))

    def spliced(self, splices: Sequence[_Splice]) -> str:
        content = self._bytes
        # Those at one place keep their order, but imports go first.
        order = sorted(splices, key=lambda s: (s.start, s.end, not s.text.startswith("import ")))
        for splice in reversed(order):
            content = content[: splice.start] + splice.text.encode() + content[splice.end :]
        return content.decode()


def _helper(file: _File, first: ast.Call) -> tuple[str, list[_Splice]]:
    """It stands above every guard, since a script may make a launch before its last line."""
    owner = next(node for node in file.tree.body if (node.end_lineno or 0) >= first.lineno)
    known = next(filter(_is_helper, file.tree.body), None)
    if known and known.lineno < owner.lineno:
        return known.name, []
    name = known.name if known else _new_name(syntax.GUARD, set(re.findall(r"\w+", file.source)))
    added = file.above(owner, f"{HELPER.format(name=name)}\n\n")
    return name, [added, file.without(known)] if known else [added]


def _is_helper(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    if not isinstance(node, ast.FunctionDef) or not node.name.startswith(syntax.GUARD):
        return False
    return ast.dump(node) == ast.dump(ast.parse(HELPER.format(name=node.name)).body[0])


def _guards(
    file: _File, call: ast.Call, choices: Sequence[Choice], helper: str, gpu: str | None
) -> _Splice:
    statement = next(n for n in ast.walk(file.tree) if getattr(n, "value", None) is call)
    assert isinstance(statement, ast.stmt)
    indent = file.lines[statement.lineno - 1][: statement.col_offset].decode()
    step, lines = "\t" if "\t" in indent else "    ", []
    for choice in choices:
        site = choice.kernel.site
        # No gate varies a float, so a new body may be right for the recorded one alone.
        verified = dict(site.facts) | (site.floats if choice.sibling else {})
        facts = [f"({text}, {literal})" for text, literal in verified.items()]
        lines.append(f"{choice.flag} = {helper}(")
        lines += [f"{step}{each}," for each in (json.dumps(gpu) if gpu else "None", *facts)]
        lines.append(")")
    return file.above(statement, "".join(f"{indent}{line}\n" for line in lines))


def _rewritten(file: _File, choices: Sequence[Choice]) -> Iterator[_Splice]:
    names: dict[ast.FunctionDef, set[str]] = defaultdict(set)
    for choice in choices:
        if choice.edit.rewrite and choice.kernel.tree:
            names[choice.kernel.tree].add(choice.edit.rewrite)
    for tree, rewrites in names.items():
        start, end = file.offset(tree.lineno), file.offset((tree.end_lineno or 0) + 1)
        yield _Splice(start, end, _rewrite(file.text(start, end), tuple(sorted(rewrites))))


@functools.lru_cache(maxsize=8)
def _rewrite(text: str, names: tuple[str, ...]) -> str:
    module = cst.parse_module(text)
    for rewrite in (REWRITES[name] for name in names):
        module = module.visit(rewrite.transformer())
        signature = cst.ensure_type(module.body[0], cst.FunctionDef).params
        stub = cst.parse_statement(f"def f({rewrite.switch}: tl.constexpr = {rewrite.off}): ...")
        [switch] = cst.ensure_type(stub, cst.FunctionDef).params.params
        module = module.with_deep_changes(signature, params=appended(signature.params, switch))
    return module.code


def _sibling(file: _File, choice: Choice) -> _Splice:
    kernel = choice.kernel
    assert kernel.tree and kernel.jit_decorator
    module = cst.parse_module((choice.edit.body or "").replace("\r\n", "\n"))
    function = cst.ensure_type(module.body[0], cst.FunctionDef)
    body = module.code_for_node(
        function.with_changes(name=cst.Name(choice.sibling or ""), leading_lines=())
    )
    note = (
        f"# Stands in for {kernel.name} where its launch says so. Change or remove them together."
    )
    text = f"\n\n{note}\n@{ast.unparse(kernel.jit_decorator)}\n{body.rstrip()}\n"
    return file.before_line((kernel.tree.end_lineno or 0) + 1, text)


def _imports(file: _File, modules: Sequence[str]) -> Iterator[_Splice]:
    imports = [node for node in file.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    plain = [a for node in imports if isinstance(node, ast.Import) for a in node.names]
    bound = {alias.name.partition(".")[0] for alias in plain if not alias.asname}
    usual = [node for node in imports if getattr(node, "module", "") != "__future__"]
    place = (
        usual[0]
        if usual
        else next(n for n in file.tree.body if not isinstance(n, (ast.Expr, ast.ImportFrom)))
    )
    for module in (module for module in modules if module not in bound):
        yield file.before_line(syntax.first_line(place), f"import {module}\n")
