"""Notices a patch that is activated in a factory's file which no other code imports."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Target
from kernelopt.engine.store.checkout import Checkout, walk_source_folders

UNREACHED = (
    "The patch is activated in {path}, which no other file here imports. If production does not "
    "import it either, the patch does nothing there: name a file that it does import, as "
    "`activate-in` of the target {name} in .github/kernelopt.yml."
)
_RUNS_ITSELF = re.compile(rb"\.compile\b|__main__")


def list_notes(targets: Iterable[Target], checkout: Checkout) -> Iterator[str]:
    for target in targets:
        text = checkout.original.read(target.path) if target.path in checkout.patch else None
        if not text or not target.factory or target.activate_in or _RUNS_ITSELF.search(text):
            continue
        if not _is_imported(PurePosixPath(target.path), checkout):
            yield UNREACHED.format(path=target.path, name=target.name)


def _is_imported(path: PurePosixPath, checkout: Checkout) -> bool:
    """Tell whether an import may name this file. Its folder is ignored, so as to err on yes."""
    module = re.escape((path.parent.name if path.stem == "__init__" else path.stem).encode())
    statement = re.compile(rb"^[ \t]*(?:from|import)\b[^\n(]*(?:\([^)]*)?\b%s\b" % module, re.M)
    for folder, names in walk_source_folders(checkout.root):
        for other in (folder / name for name in names if name.endswith(".py")):
            file = checkout.root / other
            with ignoring(f"reading {other}", OSError):
                is_plain = other != path and file.is_file() and not file.is_symlink()
                if is_plain and statement.search(file.read_bytes()):
                    return True
    return False
