"""Writes, recognizes and removes the statements that activate a folder."""

import ast
import codecs
import logging

from kernelopt.engine.replacements.manifest import FOLDER

log = logging.getLogger(__name__)

_FORMAT_1 = (
    '[__import__("runpy").run_path(str(file))["activate"]() for file in '
    f'__import__("pathlib").Path(__file__).parent.glob("{FOLDER}/runtime.py")]'
)
EITHER_WAY = f"""\
try:
    from . import {FOLDER}  # noqa: F401
except ImportError:  # this file also runs outside a package
    import {FOLDER}  # noqa: F401"""
# It works however the module is loaded, and does nothing in a build that left the folder out.
BY_PATH = f"""\
try:  # by path, since no import would work wherever this file is loaded
    import pathlib
    import runpy

    runpy.run_path(
        f"{{pathlib.Path(__file__).parent}}/{FOLDER}/runtime.py",
    )["activate"]()
except (FileNotFoundError, NameError):
    pass  # without that folder, torch.compile's own kernels run"""
BY_PATH_AFTER_PATHLIB = BY_PATH.replace("    import pathlib\n", "")


def write_import(package: str) -> str:
    """Return the import of the folder from this package. "" stands for the top level."""
    return f"from {package} import {FOLDER}" if package else f"import {FOLDER}"


def is_activation(node: ast.stmt) -> bool:
    """Tell whether it is exactly one of our statements, however a formatter has wrapped it."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return [(name.name, name.asname) for name in node.names] == [(FOLDER, None)]
    texts = (_FORMAT_1, EITHER_WAY, BY_PATH, BY_PATH_AFTER_PATHLIB)
    return isinstance(node, (ast.Expr, ast.Try)) and any(_is_same(node, text) for text in texts)


def is_activated(source: bytes) -> bool:
    """Tell whether the module activates a folder, even in a person's own way."""
    return any(
        (isinstance(node, ast.alias) and node.name == FOLDER)
        or (isinstance(node, ast.Constant) and str(node.value).endswith(f"{FOLDER}/runtime.py"))
        for node in ast.walk(_parse(source))
    )


def has_format_1_line(source: bytes) -> bool:
    return any(_is_same(node, _FORMAT_1) for node in _parse(source).body)


def remove_activation(source: bytes) -> bytes:
    """Remove the statement, with the blank lines that came with it. A person's own way stays."""
    body, (mark, lines) = _parse(source).body, split_lines(source)
    for node in reversed(body):
        if not is_activation(node) or _shares_a_line(node, body):
            continue
        start, end = node.lineno - 1, node.end_lineno or 0
        is_padded = not _is_same(node, _FORMAT_1)
        if is_padded and node is body[0]:
            while lines[end:] and _is_empty(lines[end]):
                end += 1
        elif is_padded and _is_empty(lines[start - 1]):
            start -= not b"".join(lines[end : end + 1]).strip()  # it is a paragraph of its own
        if start and not lines[end - 1].endswith((b"\n", b"\r")):
            lines[start - 1] = lines[start - 1].rstrip(b"\r\n")
        del lines[start:end]
    return mark + b"".join(lines)


def split_lines(source: bytes) -> tuple[bytes, list[bytes]]:
    """Return the byte order mark, if there is one, and the lines after it."""
    mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    return mark, source.removeprefix(mark).splitlines(keepends=True)


def _shares_a_line(node: ast.stmt, body: list[ast.stmt]) -> bool:
    others = (other for other in body if other is not node)
    return any(o.end_lineno == node.lineno or o.lineno == node.end_lineno for o in others)


def _is_empty(line: bytes) -> bool:
    return not line.strip(b"\r\n")


def _is_same(node: ast.stmt, text: str) -> bool:
    [ours] = ast.parse(text).body
    is_as_large = len([*ast.walk(node)]) == len([*ast.walk(ours)])  # a long one would overflow
    return type(node) is type(ours) and is_as_large and ast.dump(node) == ast.dump(ours)


def _parse(source: bytes) -> ast.Module:
    try:
        return ast.parse(source if FOLDER.encode() in source else b"")
    except (SyntaxError, ValueError) as error:
        log.debug("a file that does not parse activates nothing: %s", error)
        return ast.Module([], [])
