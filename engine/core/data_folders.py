"""Links the folders that the machine's owner shows to workers into a copy of the checkout."""

import os
from collections.abc import Iterable
from pathlib import Path

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import DataFolder


def link_into(root: Path, folders: Iterable[DataFolder]) -> None:
    """Make each folder appear at its place under `root`. What is there already stays."""
    for folder in folders:
        if folder.place is None:
            continue
        destination = root / folder.place
        # A pull request may have put a link on the way, and the engine must not write through it.
        if os.path.realpath(destination) == str(destination):
            with ignoring(f"placing {folder.path}", FileExistsError, NotADirectoryError):
                destination.parent.mkdir(parents=True, exist_ok=True)
                _merge(Path(folder.path), destination)


def _merge(source: Path, destination: Path) -> None:
    if not os.path.lexists(destination):
        destination.symlink_to(source)
    elif source.is_dir() and destination.is_dir() and not destination.is_symlink():
        for entry in source.iterdir():
            _merge(entry, destination / entry.name)
