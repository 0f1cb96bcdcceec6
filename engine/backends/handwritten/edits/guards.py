"""Reads the edits that a user's file already holds. Each is known by its guard, or by its pin."""

import ast
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelopt.engine.backends.handwritten.edits.domains import Domain, parse_fact
from kernelopt.engine.backends.handwritten.edits.imports import Reference
from kernelopt.engine.backends.handwritten.edits.splices import parse
from kernelopt.engine.core import syntax
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import Case
from kernelopt.engine.core.types import Kind
from kernelopt.engine.store.checkout import Checkout, walk_source_folders

log = logging.getLogger(__name__)

MARKERS = ("_is_tuned_for", syntax.PIN)  # a file with neither word holds no edit


@dataclass(frozen=True, eq=False)
class Guard:
    """A guard is one call of a Triton guard or a Helion pin, with the edit that it enables."""

    path: str
    source: str
    call: ast.Call
    kind: Kind
    function: str  # the launching function, or the global that holds the pinned kernel
    kernel: str  # as this file spells it
    flag: str | None = None  # the variable that takes the guard's answer
    launch: ast.Call | None = None  # the one that reads the flag
    index: int | None = None  # of that launch among the function's

    def keyword(self, name: str) -> Any:
        """Return the literal that the call passes under this name, or None."""
        return next((read_literal(k.value) for k in self.call.keywords if k.arg == name), None)

    @property
    def has_fingerprint(self) -> bool:
        """Tell whether the call has a fingerprint. The first release wrote none."""
        return any(keyword.arg == "fingerprint" for keyword in self.call.keywords)

    @property
    def gpu(self) -> str | None:
        is_positional = self.call.args and not self.has_fingerprint
        gpu = read_literal(self.call.args[0]) if is_positional else self.keyword("gpu")
        return gpu if isinstance(gpu, str) else None

    @property
    def facts(self) -> dict[str, str]:
        """Return the text of each argument that it compares, with that of the verified value."""
        pairs = (node.elts for node in self.call.args if isinstance(node, ast.Tuple))
        return {ast.unparse(pair[0]): ast.unparse(pair[-1]) for pair in pairs if pair}

    @property
    def domain(self) -> Domain:
        """Return the launches that a Triton guard admits."""
        exact = Domain(self.facts, self.keyword("overlap") or ())
        match self.call.args[:1]:
            case [ast.Tuple([ast.NamedExpr(ast.Name(variable)), ast.Call(args=bounds)])]:
                match [*map(read_literal, bounds)]:
                    case [int(start), int(stop)]:
                        return replace(exact, low=start, high=stop - 1, variable=variable)
        return exact

    def find_rows(self, case: Case) -> int | None:
        """Return the row count at which its range takes in this Triton launch, if it does."""
        site = case.launch.site
        if not site or not self.domain.high:
            return None
        given = dict(site.facts) | (site.floats if self.sibling else {})
        facts = {ast.unparse(parse_fact(text)): value for text, value in given.items()}
        return self.domain.find_rows(Domain(facts, site.overlap))

    @property
    def jit_functions(self) -> list[Reference]:
        """Return where the jit functions among the launch's arguments are defined."""
        given = self.keyword("jit_functions")
        places = (str(each).rpartition(":") for each in given) if type(given) is tuple else ()
        return [(path, (name,)) for path, _, name in places]

    @property
    def config(self) -> dict[str, Any]:
        given = (k.value for k in self.call.keywords if k.arg == "config")
        keywords = (each for node in given for each in getattr(node, "keywords", ()))
        return {keyword.arg: read_literal(keyword.value) for keyword in keywords if keyword.arg}

    @property
    def sibling(self) -> str | None:
        """Return the name of the rewritten copy of the kernel that it launches, if any."""
        callee = self.chosen(syntax.split_launch(self.launch)[0]) if self.launch else None
        pattern = rf"{re.escape(self.kernel)}_[0-9a-f]{{4}}"
        names = syntax.find_names(callee) if callee else ()
        return next((name for name in names if re.fullmatch(pattern, name)), None)

    def chosen(self, node: ast.expr) -> ast.expr | None:
        """Return what a part of the launch is where this guard says yes, if it depends on that."""
        while isinstance(node, ast.IfExp):
            if ast.unparse(node.test) == self.flag:
                return node.body
            node = node.orelse
        return None

    def is_at(self, case: Case) -> bool:
        """Tell whether it is for the case's launch expression or pinned kernel, at any shapes."""
        index = case.launch.site.index if case.launch.site else None
        return (self.path, self.function, self.index) == (case.call.path, case.call.function, index)

    def is_for(self, case: Case) -> bool:
        """Tell whether it was verified with this Triton launch's arguments."""
        if not (site := case.launch.site) or not self.is_at(case):
            return False
        if self.domain.high:
            return self.find_rows(case) is not None
        recorded = dict(site.facts) | (site.floats if self.sibling else {})
        facts = {text: ast.unparse(ast.parse(value)) for text, value in recorded.items()}
        if self.has_fingerprint:
            return self.facts == facts and (self.keyword("overlap") or ()) == site.overlap
        # It has no strides, which follow the shape.
        return all(facts.get(text, "").startswith(v.rstrip(",)")) for text, v in self.facts.items())


def read_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):  # it is no literal
        return None


def find_edited_files(root: Path) -> list[str]:
    found = []
    for folder, names in walk_source_folders(root):
        for path in (folder / name for name in names if name.endswith(".py")):
            with ignoring(f"reading {path}", OSError):
                is_plain = (file := root / path).is_file() and not file.is_symlink()
                found += [str(path)] if is_plain and _has_marker(file.read_bytes()) else []
    return found


def _has_marker(content: bytes) -> bool:
    return any(sign.encode() in content for sign in MARKERS)


def read(checkout: Checkout, path: str) -> list[Guard]:
    """Return a file's guards. An unreadable file has none: running it reports the cause."""
    with ignoring(f"reading {path}", BadInput, UnicodeDecodeError):
        content = checkout.read(path) or b""
        return find(path, content.decode()) if _has_marker(content) else []
    return []


def find(path: str, source: str) -> list[Guard]:
    """Return a file's guards in the order of its text, or none if it does not parse."""
    try:
        tree = parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        log.debug("%s has no guards, since it does not parse: %s", path, error)
        return []
    found = []
    for name, function in syntax.find_functions(tree):
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
        found += [_triton(path, source, name, function, c) for c in calls if _is_guard(c)]
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name, decorator_list=decorators):
                found += [Guard(path, source, d, "helion", name, name) for d in _pins(decorators)]
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                pins: list[ast.Call] = []
                while isinstance(value, ast.Call) and value.args:
                    pins, value = [*pins, *_pins([value.func])], value.args[0]
                kernel = value.id if isinstance(value, ast.Name) else name
                found += [Guard(path, source, pin, "helion", name, kernel) for pin in pins]
    return sorted(found, key=lambda guard: (guard.call.lineno, guard.call.col_offset))


def _is_guard(call: ast.Call) -> bool:
    """Tell a guard from a user's function with the first release's name, by its pairs."""
    has_pairs = any(isinstance(node, ast.Tuple) and len(node.elts) == 2 for node in call.args)
    name = getattr(call.func, "id", "")
    return name == syntax.GUARD or (syntax.is_guard(name) and has_pairs)


def _pins(nodes: list[ast.expr]) -> list[ast.Call]:
    return [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") == syntax.PIN]


def _triton(path: str, source: str, name: str, function: ast.FunctionDef, call: ast.Call) -> Guard:
    assignments = (n for n in ast.walk(function) if isinstance(n, ast.Assign) and n.value is call)
    flag = next((ast.unparse(each.targets[0]) for each in assignments), None)
    for index, launch in enumerate(syntax.find_launches(function)):
        if launch.lineno > call.lineno and flag in syntax.find_names(launch):
            kernel = _find_kernel(function, call, launch)
            return Guard(path, source, call, "triton", name, kernel, flag, launch, index)
    return Guard(path, source, call, "triton", name, name, flag)


def _find_kernel(function: ast.FunctionDef, guard: ast.Call, launch: ast.Call) -> str:
    for fact in guard.args:
        match fact:  # a callee that may vary has a fact of the form `callee is kernel`
            case ast.Tuple([ast.Compare(ops=[ast.Is()], comparators=[ast.Name(kernel)]), *_]):
                return kernel
    callee, _ = syntax.split_launch(launch)
    return ast.unparse(syntax.strip_edits(callee, syntax.find_guard_flags(function)))
