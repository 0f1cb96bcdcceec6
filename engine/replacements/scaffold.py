"""The files of a folder that are no target's own. Each has the same bytes in every folder."""

from collections.abc import Iterable
from pathlib import Path

import kernelopt
from kernelopt.engine.replacements import imports
from kernelopt.engine.replacements.imports import Reader
from kernelopt.engine.replacements.manifest import Record

RUNTIME = "runtime"
# Format 1's whole runtime had this name, and its activating line runs the file by its path.
LOADER = "runtime.py"

_PACKAGE = Path(kernelopt.__file__).parent
_FILES = {
    "__init__.py": '''"""Verified kernels that stand in for some of torch.compile's own.

Importing this package turns them on for whatever is compiled afterwards. Each one runs
only on the GPU, versions and shapes that its entry in targets/ states. Anywhere else
the compiler's own kernels run.

    status()             says which ones ran, how often, and why the others did not
    KERNELOPT_REPORT=1   prints that when the process exits
    KERNELOPT_STRICT=1   makes a mismatch an error
    KERNELOPT_DISABLE=1  turns them all off

kernelopt wrote this folder. To undo that, delete it and the line that imports it.
"""

from pathlib import Path

from .runtime.folder import activate

status = activate(Path(__file__).parent).status
''',
    ".gitattributes": """\
/runtime/** linguist-generated
/runtime.py linguist-generated
/targets/** linguist-generated
""",
    LOADER: '''"""Activates this folder for a module that runs this file by its path."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path


def activate():
    folder = Path(__file__).parent.resolve()
    name = f"kernelopt_{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.runtime.folder").activate(folder)
''',
}
TOP_LEVEL = tuple(_FILES)


def render(records: Iterable[Record], *, with_loader: bool) -> dict[str, bytes]:
    """Return this release's files for a folder with these records, by their paths within it."""
    paths = {*list_needed(records, _read_if_ours), ".gitattributes", *[LOADER] * with_loader}
    return {path: _read_ours(path) for path in sorted(paths)}


def list_runtime_packages() -> list[str]:
    """Return the folders in which a copy of the runtime may have files."""
    markers = sorted((_PACKAGE / RUNTIME).rglob("__init__.py"))
    return [file.parent.relative_to(_PACKAGE).as_posix() for file in markers]


def list_needed(records: Iterable[Record], read: Reader) -> set[str]:
    """Return the files without which these records cannot run, going by the folder's imports."""
    parts = {f"{RUNTIME}/{part}.py" for record in records for part in record.runtime_parts}
    return imports.follow(["__init__.py", *parts], read)


def _read_if_ours(path: str) -> bytes | None:
    return _read_ours(path) if path in _FILES or (_PACKAGE / path).is_file() else None


def _read_ours(path: str) -> bytes:
    if path in _FILES:
        return _FILES[path].encode()
    return (_PACKAGE / path).read_bytes()
