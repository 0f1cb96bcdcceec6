"""Walks the folders of a checkout that hold the user's own code."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def walk_source_folders(root: Path) -> Iterator[tuple[PurePosixPath, list[str]]]:
    """Yield each folder with its files' names, but no hidden one, and no copy of the code."""
    for parent, children, files in os.walk(root):
        here = Path(parent)
        is_run = "patch.json" in files and "job.json" in files  # its patch was never applied
        copies = {"site-packages", *(["lib"] if here.name == "build" else [])}
        shown = (name for name in children if not name.startswith(".") and name not in copies)
        children[:] = [] if is_run else sorted(shown)
        yield PurePosixPath(here.relative_to(root).as_posix()), sorted(files)
