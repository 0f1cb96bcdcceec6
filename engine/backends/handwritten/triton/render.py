"""Writes edits into the user's file. Every byte that an edit has no need to change stays."""

import ast
import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import libcst as cst

from kernelopt.engine.backends.handwritten.edits import helpers
from kernelopt.engine.backends.handwritten.edits.cst_lists import append_item
from kernelopt.engine.backends.handwritten.edits.fingerprints import UNSTAMPED
from kernelopt.engine.backends.handwritten.edits.splices import File, Splice
from kernelopt.engine.backends.handwritten.rows import formulas
from kernelopt.engine.backends.handwritten.triton import launch
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.launch import Choice
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.core import codec, syntax
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import Environment

SIBLING_NOTE = "# Stands in for {} where its launch says so, until either of them changes."


def render(source: str, edits: Mapping[Case, Edit], environment: Environment) -> str:
    """Return the edited file. Its new guards admit nothing until `Stamper.stamp` fills them in."""
    file = File(source)
    sites: dict[ast.Call, list[Choice]] = defaultdict(list)
    for case, edit in edits.items():
        kernel = Kernel.of(source, case)
        sibling = name_sibling(kernel.name, edit) if edit.body else None
        flags = {choice.flag for site in sites.values() for choice in site}
        taken = syntax.find_names(kernel.launcher) | flags
        flag = _new_name("tuned", taken)
        variable = _new_name(f"{flag}_rows", taken)
        sites[kernel.launch].append(Choice(flag, kernel, edit, sibling, variable))
    choices = [choice for site in sites.values() for choice in site]
    splices = []
    for call, site in sites.items():
        splices.append(_render_guards(file, call, site, environment))
        splices.append(file.replace(call, launch.edit_call(file.read(call), site, file.newline)))
    splices += _render_rewrites(file, choices)
    splices += {_render_sibling(file, choice) for choice in choices if choice.sibling}
    needs_triton = any("triton.heuristics(" in splice.text for splice in splices)
    text = helpers.install(file.apply(splices))
    return helpers.add_import(text, "triton") if needs_triton else text


def name_sibling(kernel: str, edit: Edit) -> str:
    return f"{kernel}_{codec.digest(edit.body)[:4]}"


def _new_name(stem: str, taken: set[str]) -> str:
    names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def _render_guards(
    file: File, call: ast.Call, choices: Sequence[Choice], environment: Environment
) -> Splice:
    statement = next(n for n in ast.walk(file.tree) if getattr(n, "value", None) is call)
    assert isinstance(statement, ast.stmt)
    indent = file.lines[statement.lineno - 1][: statement.col_offset].decode()
    step, lines = "\t" if "\t" in indent else "    ", []
    for choice in choices:
        site, rows, variable = choice.kernel.site, choice.edit.rows, choice.variable
        # No gate varies a float, so a new body may be right for the recorded one alone.
        verified = dict(rows.facts if rows else site.facts) | (
            site.floats if choice.sibling else {}
        )
        given = [f"({variable} := {rows.count}, {rows})"] if rows else []
        given += [f"({text}, {formulas.rename(it, variable)})" for text, it in verified.items()]
        given += [f"overlap={site.overlap}"] if site.overlap else []
        if places := tuple(f"{path}:{name}" for path, name in site.jit_functions):
            given.append(f"jit_functions={places!r}")
        given += [
            f"gpu={json.dumps(environment.gpu) if environment.gpu else None}",
            f"triton_version={json.dumps(environment.triton)}",
            f'fingerprint="{UNSTAMPED}"',
        ]
        lines += [f"{choice.flag} = {syntax.GUARD}(", *(f"{step}{each}," for each in given)]
        lines.append(")")
    return file.insert_above(statement, "".join(f"{indent}{line}\n" for line in lines))


def _render_rewrites(file: File, choices: Sequence[Choice]) -> Iterator[Splice]:
    names: dict[ast.FunctionDef, set[str]] = defaultdict(set)
    for choice in choices:
        if choice.edit.rewrite and choice.kernel.tree:
            names[choice.kernel.tree].add(choice.edit.rewrite)
    for tree, rewrites in names.items():
        yield file.replace(tree, _rewrite(file.read(tree), tuple(sorted(rewrites))))


@functools.lru_cache(maxsize=8)
def _rewrite(text: str, names: tuple[str, ...]) -> str:
    module = cst.parse_module(text)
    for rewrite in (REWRITES[name] for name in names):
        module = module.visit(rewrite.transformer)
        signature = cst.ensure_type(module.body[0], cst.FunctionDef).params
        parameter = f"{rewrite.switch.name}: tl.constexpr = {rewrite.switch.off}"
        stub = cst.parse_statement(f"def f({parameter}): ...")
        [switch] = cst.ensure_type(stub, cst.FunctionDef).params.params
        module = module.with_deep_changes(signature, params=append_item(signature.params, switch))
    return module.code


def _render_sibling(file: File, choice: Choice) -> Splice:
    kernel = choice.kernel
    assert kernel.tree and kernel.jit_decorator
    module = cst.parse_module((choice.edit.body or "").replace("\r\n", "\n"))
    function = cst.ensure_type(module.body[0], cst.FunctionDef)
    renamed = function.with_changes(name=cst.Name(choice.sibling or ""), leading_lines=())
    body = module.code_for_node(renamed)
    note = SIBLING_NOTE.format(kernel.name)
    text = f"\n\n{note}\n@{ast.unparse(kernel.jit_decorator)}\n{body.rstrip()}\n"
    return file.insert_before((kernel.tree.end_lineno or 0) + 1, text)
