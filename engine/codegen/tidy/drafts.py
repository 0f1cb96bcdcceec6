"""Repairs what a linter would refuse in an agent's draft, and keeps its layout and comments."""

import ast
import io
import tokenize

from kernelopt.engine.codegen.tidy import variables

AMBIGUOUS = ("l", "O", "I")  # they look like digits


def repair(code: str) -> str:
    """Return a draft that parses, without dead lines, unused names or ambiguous ones."""
    while (shorter := _drop_dead_lines(code)) != code:
        code = shorter
    return _rename_ambiguous(_mark_unused(code))


def _find_kernels(code: str) -> list[ast.FunctionDef]:
    functions = (node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef))
    return [function for function in functions if function.decorator_list]


def _drop_dead_lines(code: str) -> str:
    lines, dead = code.split("\n"), set[int]()
    for function in _find_kernels(code):
        reads = variables.count_reads(function)
        for block, _ in variables.find_blocks(function):
            spans = [range(each.lineno - 1, each.end_lineno or 0) for each in block]
            found = [at for at, each in enumerate(block) if variables.is_dead(each, reads)]
            is_line_each = sum(map(len, spans)) == len(set().union(*spans))
            if is_line_each and len(found) < len(block):
                dead.update(*(spans[at] for at in found))
    return "\n".join(line for at, line in enumerate(lines) if at not in dead)


def _mark_unused(code: str) -> str:
    """Put `_` before each variable that is never read, such as a loop's counter."""
    lines = code.encode().split(b"\n")  # the tree's columns count bytes
    for function in _find_kernels(code):
        reads, names = variables.count_reads(function), variables.find_names(function)
        for name in sorted(names, key=lambda name: -name.col_offset):
            if not (reads[name.id] or reads[f"_{name.id}"] or name.id.startswith("_")):
                line, at = lines[name.lineno - 1], name.col_offset
                lines[name.lineno - 1] = line[:at] + b"_" + line[at:]
    return b"\n".join(lines).decode()


def _rename_ambiguous(code: str) -> str:
    tokens, lines = list(tokenize.generate_tokens(io.StringIO(code).readline)), code.split("\n")
    taken = {token.string for token in tokens}
    for token in reversed(tokens):
        if token.string in AMBIGUOUS and f"{token.string}_" not in taken:
            row, at = token.end
            lines[row - 1] = f"{lines[row - 1][:at]}_{lines[row - 1][at:]}"
    return "\n".join(lines)
