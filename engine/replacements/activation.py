"""The one line in a user's module that activates the replacement folder beside it."""

import ast
import logging

from kernelopt.engine.replacements.manifest import FOLDER

log = logging.getLogger(__name__)

# It binds no name, works however the module is loaded (in a package, alone, or as a script), and
# does nothing in a build that left the folder out.
ACTIVATION = (
    '[__import__("runpy").run_path(str(file))["activate"]() for file in '
    f'__import__("pathlib").Path(__file__).parent.glob("{FOLDER}/runtime.py")]  # noqa  # fmt: skip'
)


def is_activated(source: bytes) -> bool:
    return f"{FOLDER}/runtime.py".encode() in source


def add_activation(source: bytes) -> bytes:
    """Add the line after imports and constants, so that settings made there come first."""
    if is_activated(source):
        return source
    body = ast.parse(source).body
    definitions = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    count = next((i for i, node in enumerate(body) if isinstance(node, definitions)), len(body))
    lines = source.splitlines(keepends=True)
    newline = b"\r\n" if b"\r\n" in source else b"\n"
    at = (body[count - 1].end_lineno or 0) if 0 < count < len(body) else len(lines)
    if at and not lines[at - 1].endswith((b"\n", b"\r")):
        lines[at - 1] += newline
    return b"".join([*lines[:at], ACTIVATION.encode() + newline, *lines[at:]])


def remove_activation(source: bytes) -> bytes:
    """Remove the line, even if a formatter has wrapped it. One that a person rewrote stays."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError) as error:
        log.debug("the activation stays in a file that does not parse: %s", error)
        return source
    ours, lines = ast.dump(ast.parse(ACTIVATION).body[0]), source.splitlines(keepends=True)
    for node in reversed(body):
        others = (other for other in body if other is not node)
        first, last = node.lineno, node.end_lineno
        if ast.dump(node) == ours and not any(
            o.end_lineno == first or o.lineno == last for o in others
        ):
            del lines[first - 1 : last]
    return b"".join(lines)
