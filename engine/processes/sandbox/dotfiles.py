"""Finds what a sandbox hides inside the folders that it shows, such as `.env` and `.git`."""

import os
import subprocess
from collections.abc import Collection, Iterator, Set
from pathlib import Path

from kernelopt.engine.core import temporary
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.logs import ignoring

MAX_HIDDEN = 1000  # each takes a mount, and bubblewrap's command line has a limit
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# Wheels keep their libraries in the first, and the Hugging Face cache needs the second offline.
_PARTS_OF_PACKAGES = (".libs", ".no_exist")


def find(
    folders: Collection[Path], needed: Collection[Path], data: Collection[Path] = ()
) -> list[Path]:
    """Return the real paths of the untracked dotfiles and the sockets under `folders`.

    Python environments stay visible, and so does the way to each `needed` path. A temporary folder
    of kernelopt's has nothing to hide: an exported commit holds only tracked files. A `data` folder
    may hold millions of files, so only its top is searched.
    """
    roots = {folder.resolve() for folder in folders if folder.is_dir()}
    data = {folder.resolve() for folder in data}
    shown = {*roots, *needed, *(path.resolve() for path in needed), *data}
    hidden = {path for folder in data - roots for path in _search_top(folder, shown)}
    for root in roots:
        if temporary.contains(root):
            continue
        kept = shown | {root / name for name in list_tracked(root) if "/." in f"/{name}"}
        above_kept = {parent for path in kept for parent in path.parents}
        for path in _search(root, kept, above_kept):
            # Through a link, it is the target that would be read.
            real = Path(os.path.realpath(path))
            is_ours = real.is_file() and real.is_relative_to(root) and real not in kept
            if real == path or (is_ours and real.name not in list_tracked(real.parent)):
                hidden.add(real)
        if len(hidden) > MAX_HIDDEN:
            raise CouldNotRun(
                f"{root} has over {MAX_HIDDEN} untracked dotfiles, which is more than a sandbox "
                "can hide: remove them, or use a clean checkout"
            )
    return sorted(path for path in hidden if hidden.isdisjoint(path.parents))


def _search(
    folder: Path, kept: Set[Path], above_kept: Set[Path], *, is_dotted: bool = False
) -> Iterator[Path]:
    """Yield the paths to hide. Inside a dot-folder, that is all that is not kept."""
    with ignoring(f"searching {folder}", PermissionError, FileNotFoundError):
        for entry in list(os.scandir(folder)):
            hides = is_dotted or (entry.name[0] == "." and entry.name not in _PARTS_OF_PACKAGES)
            hides |= entry.name == "node_modules"  # as a whole, since it has thousands
            if not hides and (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                continue
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            if path in kept or (is_folder and is_environment(path)):
                continue
            if is_folder and (not hides or path in above_kept):
                yield from _search(path, kept, above_kept, is_dotted=hides)
            else:
                yield path


def _search_top(folder: Path, shown: Set[Path]) -> Iterator[Path]:
    for path in folder.glob(".*"):
        if not path.is_symlink() and not any(other.is_relative_to(path) for other in shown):
            yield path


def is_environment(folder: Path) -> bool:
    return any(os.access(folder / marker, os.F_OK) for marker in _ENVIRONMENT_MARKERS)


def list_tracked(folder: Path) -> list[str]:
    """Return the files that git tracks, or none where git is missing or finds no repository."""
    words = ["git", "-c", "core.fsmonitor=", "ls-files", "-z", "--recurse-submodules"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with ignoring(f"asking git about {folder}", OSError):
        listing = subprocess.run(words, cwd=folder, env=env, capture_output=True, check=False)
        return os.fsdecode(listing.stdout).split("\0")
    return []
