"""Turns a plan's source into files under a folder's `kernels/`, and reads a plan back.

A plan's own kernels are one file, which imports the templates that they call from another. A
template that is launched has its own. A file is named after its content, so any two follow-ups that
write one path write the same bytes. The code stays as the gates judged it. Every path here is
relative to the folder.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelopt.engine.core import codec, syntax
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import KERNEL_PREFIX, LaunchPlan, make_module
from kernelopt.engine.replacements import imports
from kernelopt.engine.replacements.formatting import (
    dump_code,
    find_docstring,
    format_module,
    write_docstring,
)
from kernelopt.engine.replacements.imports import Reader
from kernelopt.engine.replacements.manifest import KERNELS, Entry, Launches, RewriteEntry

MIN_SHARED_LINES = 12  # a file of their own would make fewer lines of helpers no shorter
MAX_IMPORT = 79  # isort would wrap a longer line, and not as ruff does
MAX_TITLE = 40

_PACKAGE = b'"""The Triton kernels. The files in ../targets say when and how each one runs."""\n'
# Format 1 put this above a plan's source. Its files stay where they are, beside `kernels/`.
_FORMAT_1_HEADER = re.compile(r'\A# flake8: noqa\r?\n"""[^"]*"""\s*')


@dataclass(frozen=True)
class StoredPlan:
    """This is a plan as a folder holds it."""

    file: str  # the module that has each step's kernel
    launches: Launches
    files: dict[str, bytes]  # that module, and all that it needs


class _Module:
    """A module is source text, taken apart into its jit functions."""

    def __init__(self, source: str) -> None:
        self.tree, self._lines = ast.parse(source), re.split(r"\r\n?|\n", source)
        self.functions = {n.name: n for n in self.tree.body if isinstance(n, ast.FunctionDef)}

    def get_text(self, node: ast.stmt, docstring: str | None = None) -> str:
        """Return a statement with its comments. A function may get another docstring, or none."""
        lines, last = list(self._lines), node.end_lineno or 0
        if isinstance(node, ast.FunctionDef) and docstring is not None:
            at = syntax.first_line(node.body[0]) - 1
            while lines[at - 1].lstrip().startswith("#"):
                at -= 1
            new = [write_docstring(docstring, " " * node.body[0].col_offset)] if docstring else []
            lines[find_docstring(node, lines) or slice(at, at)] = new
            last += len(lines) - len(self._lines)
        return "\n".join([*lines[syntax.first_line(node) - 1 : last], ""])

    def list_used(self, roots: Iterable[str], leaves: Collection[str] = ()) -> list[str]:
        """Return the roots and the functions that they need, callees first, down to the leaves."""
        seen, order = set[str](), []

        def visit(name: str) -> None:
            if name in self.functions and name not in seen:
                seen.add(name)
                for used in (
                    () if name in leaves else sorted(syntax.find_names(self.functions[name]))
                ):
                    visit(used)
                order.append(name)

        for root in roots:
            visit(root)
        return order

    def can_share(self, names: Sequence[str]) -> bool:
        """Tell whether these functions are worth a file, which the last one's docstring opens."""
        needed = (self.functions[name] for name in self.list_used(names))
        return bool(
            sum(len(ast.unparse(function).splitlines()) for function in needed) >= MIN_SHARED_LINES
            and find_docstring(self.functions[names[-1]], self._lines)
            and len(_write_import("x_12345678", names)) <= MAX_IMPORT
        )


def store(plan: LaunchPlan) -> StoredPlan:
    """Return the files for a plan that gate 1 has passed."""
    module, launched = _Module(plan.source), [*dict.fromkeys(step.kernel for step in plan.steps)]
    templates = {name for name in module.functions if not name.startswith(KERNEL_PREFIX)}
    kernels = [name for name in launched if name not in templates]
    called = templates.intersection(module.list_used(kernels, templates)).difference(launched)
    groups = [[name] for name in launched if name in templates]
    groups += [sorted(called, key=lambda it: (len(module.list_used([it])), it))] if called else []
    files, lines, shared = {f"{KERNELS}/__init__.py": _PACKAGE}, [], set[str]()
    for names in filter(module.can_share, groups):
        *helpers, root = (module.functions[name] for name in module.list_used(names))
        code = make_module([*map(module.get_text, helpers), module.get_text(root, docstring="")])
        room = MAX_IMPORT - len(_write_import("_12345678", names))
        stem = _add_file(files, root.name[:room], ast.get_docstring(root) or "", code)
        lines.append(_write_import(stem, names))
        shared.update(names)
    lines.sort()
    lines += ["", f"__all__ = {launched}"] if shared.intersection(launched) else []
    own = [name for name in module.list_used(launched, shared) if name not in shared]
    head, _, body = make_module(module.get_text(module.functions[n]) for n in own).partition("\n\n")
    about = ast.get_docstring(module.tree) or _summarize(kernels)
    code = "\n".join([head, "", *lines, "", body])
    title = "_".join(dict.fromkeys(map(_find_title, kernels or launched)))
    stem = _add_file(files, title, about, code)
    return StoredPlan(f"{KERNELS}/{stem}.py", Launches.of(plan), files)


def store_whole(title: str, about: str, source: str) -> tuple[str, dict[str, bytes]]:
    """Return the path of a module that is kept in one piece, and the files that it needs."""
    files = {f"{KERNELS}/__init__.py": _PACKAGE}
    return f"{KERNELS}/{_add_file(files, title, about, source)}.py", files


def _write_import(module: str, names: Iterable[str]) -> str:
    return f"from .{module} import {', '.join(sorted(names))}"


def _find_title(kernel: str) -> str:
    return re.sub(rf"^{KERNEL_PREFIX}(fused_)?_*|_\d+$", "", kernel) or "kernel"


def _summarize(kernels: Iterable[str]) -> str:
    """Say what a plan of an earlier release computes, from the names of its kernels."""
    titles = dict.fromkeys(_find_title(name).replace("_", " ") for name in kernels)
    return f"Computes {', then '.join(titles)}."


def _add_file(files: dict[str, bytes], title: str, about: str, code: str) -> str:
    """Format a module, add it to the files, and return its name."""
    text = format_module(f"{write_docstring(about)}\n\n{code}")
    stem = f"{title[:MAX_TITLE].rstrip('_')}_{codec.digest(text)[:8]}"
    files[f"{KERNELS}/{stem}.py"] = text.encode()
    return stem


def read_plan(entry: Entry, read: Reader) -> LaunchPlan | None:
    """Return the entry's plan with all its source, or None if a file is missing."""
    contents = {path: read(path) for path in sorted(list_needed(entry, read))}
    if None in contents.values():
        return None
    texts = {path: (it or b"").decode(errors="replace") for path, it in contents.items()}
    source = _FORMAT_1_HEADER.sub("", texts.pop(entry.file))
    # Files that cannot be joined are left to gate 1, which refuses any import of a file.
    with ignoring(f"joining the files of {entry.file}", SyntaxError, ValueError, RecursionError):
        others = [text for path, text in texts.items() if not path.endswith("/__init__.py")]
        source = _join(_Module(source), [*map(_Module, others)]) if others else source
    return entry.plan.with_source(source)


def _join(main: _Module, templates: list[_Module]) -> str:
    """Return one module with every statement of them all, but for those that link them."""
    statements: dict[str, tuple[ast.stmt, str]] = {}
    for module in (*templates, main):
        for node in _list_code(module):
            # A template's docstring opens its file.
            is_root = module is not main and node is module.tree.body[-1]
            is_bare = isinstance(node, ast.FunctionDef) and node.body[0].lineno > node.lineno
            about = ast.get_docstring(module.tree) if is_root and is_bare else None
            key = getattr(node, "name", None) or ast.unparse(node)
            if dump_code(statements.get(key, (node,))[0]) != dump_code(node):
                raise ValueError(f"its files define {key} in two ways")
            statements.setdefault(key, (node, module.get_text(node, about)))
    ordered = sorted(statements.values(), key=lambda pair: isinstance(pair[0], ast.FunctionDef))
    about = write_docstring(ast.get_docstring(main.tree) or "")
    return "\n".join([about, *(text for _, text in ordered)])


def _list_code(module: _Module) -> Iterator[ast.stmt]:
    for node in module.tree.body:
        match node:
            case ast.Expr(ast.Constant()):
                continue
            case ast.ImportFrom(module=str(), level=1) if not any(it.asname for it in node.names):
                continue
            case ast.Assign([ast.Name("__all__")], ast.List(names)):
                if all(isinstance(name, ast.Constant) for name in names):
                    continue
        yield node


def list_needed(entry: Entry | RewriteEntry, read: Reader) -> set[str]:
    """Return the kernel files that the entry needs, whether they exist or not."""
    if isinstance(entry, RewriteEntry):
        return imports.follow([entry.stand_in.file], read) if entry.stand_in else set()
    return imports.follow([entry.file], read)
