"""Lays a kernel file out so that black, isort and ruff accept it, and never changes its code."""

import ast
import functools
import inspect
import io
import json
import subprocess
import textwrap
import tokenize

from ruff import find_ruff_bin

WIDTH = 88
RULES = "E,F,I,B,UP"


@functools.lru_cache(maxsize=512)  # a bisection stages the same kernels many times
def format_module(source: str) -> str:
    """Return the module formatted. It names any lint rule that only other code could satisfy."""
    text = _pin_disputed(_run_ruff(_wrap_comments(_wrap_docstrings(source)), "format"))
    if dump_code(ast.parse(text)) != dump_code(ast.parse(source)):
        raise RuntimeError("formatting has changed a kernel's code")
    report = _run_ruff(text, "check", "--exit-zero", "--output-format=json", f"--select={RULES}")
    broken = sorted({finding["code"] for finding in json.loads(report)})
    return f"# ruff: noqa: {', '.join(broken)}\n{text}" if broken else text


def _pin_disputed(text: str) -> str:
    """Mark each statement that black would wrap otherwise than ruff, as a long chain of calls."""
    import black  # it is slow to import, and most commands write no kernel

    if (other := black.format_str(text, mode=black.Mode())) == text:
        return text
    lines = text.split("\n")
    for ours, theirs in zip(ast.walk(ast.parse(text)), ast.walk(ast.parse(other)), strict=True):
        is_simple = isinstance(ours, ast.stmt) and not hasattr(ours, "body")
        if is_simple and ast.get_source_segment(text, ours) != ast.get_source_segment(
            other, theirs
        ):
            lines[ours.end_lineno - 1] += "  # fmt: skip"  # type: ignore[attr-defined]
    return "\n".join(lines)


def dump_code(tree: ast.AST) -> str:
    """Return text that is equal for two trees that differ only in their docstrings."""
    tree = ast.parse(ast.unparse(tree))
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)


def _run_ruff(text: str, *arguments: str) -> str:
    command = [find_ruff_bin(), *arguments, "--isolated", "--no-cache", "-"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
    return done.stdout


def write_docstring(text: str, indent: str = "") -> str:
    """Return the docstring, with the paragraphs that have a line too long filled again."""
    paragraphs = inspect.cleandoc(text).replace("\\", "/").replace('"""', "'''").split("\n\n")
    paragraphs[0], lines = f'"""{paragraphs[0]}', []
    for paragraph in paragraphs:
        own = paragraph.split("\n")
        if any(len(indent + line) > WIDTH for line in own):
            is_formulas = all(" = " in line or line.endswith(":") for line in own)
            parts, hanging = (own, "    ") if is_formulas else ([" ".join(own)], "")
            wrapper = textwrap.TextWrapper(WIDTH - len(indent), subsequent_indent=hanging)
            own = [line for part in parts for line in wrapper.wrap(part)]
        lines += [*own, ""]
    lines[-1] = '"""'
    if len(lines) == 2 and len(indent + lines[0]) + 3 <= WIDTH and not lines[0].endswith('"'):
        lines = ["".join(lines)]
    return textwrap.indent("\n".join(lines), indent)


def _wrap_docstrings(source: str) -> str:
    lines = source.split("\n")
    owners = (
        n for n in ast.walk(ast.parse(source)) if isinstance(n, (ast.Module, ast.FunctionDef))
    )
    for owner in reversed(list(owners)):
        if (text := ast.get_docstring(owner)) and (span := find_docstring(owner, lines)):
            lines[span] = [write_docstring(text, " " * owner.body[0].col_offset)]
    return "\n".join(lines)


def find_docstring(owner: ast.Module | ast.FunctionDef, lines: list[str]) -> slice | None:
    """Return the lines of the docstring, unless there is none or it shares a line with code."""
    match owner.body:
        case [first, second, *_] if ast.get_docstring(owner):
            is_first = not lines[first.lineno - 1][: first.col_offset].strip()
            if is_first and second.lineno != first.end_lineno:
                return slice(first.lineno - 1, first.end_lineno)
    return None


def _wrap_comments(source: str) -> str:
    """Put each comment of a line that is too long above that line, and wrap it."""
    lines = source.split("\n")
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    for token in reversed([token for token in tokens if token.type == tokenize.COMMENT]):
        row, column = token.start
        line, code = lines[row - 1], lines[row - 1][:column].rstrip()
        # A formatter may add spaces, and a line may be the end of a string.
        if len(code) + len(token.string) + (3 if code else column) > WIDTH and '"""' not in code:
            start = f"{line[: len(line) - len(line.lstrip())]}# "
            words = token.string.lstrip("# ")
            wrapped = textwrap.wrap(words, WIDTH, initial_indent=start, subsequent_indent=start)
            lines[row - 1 : row] = [*wrapped, *filter(None, [code])]
    return "\n".join(lines)
