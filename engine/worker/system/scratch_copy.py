"""Copies the checkout for a command to write in, so that its outputs never touch the user's files.

A working tree also holds ignored files, some of which the command needs, such as a built extension
or a data set. So everything is there: what is too large to copy is linked, with copy-on-write.
"""

import json
import logging
import os
import shutil
import stat
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from kernelopt.engine.core import codec, data_folders, protocol
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import DataFolder
from kernelopt.engine.worker.system import copy_on_write

MAX_BYTES = 1 << 30
MAX_FILES = 100_000
MAX_DATA_FILES = 10_000  # in a folder that has no Python file
_LINKED = (".git", "node_modules")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")

log = logging.getLogger(__name__)


def make(tree: Path) -> Path:
    """Return a new copy of `tree`, which is the checkout or a patched layout of it.

    The engine removes the copy when it stops this worker.
    """
    checkout = find_checkout(tree)
    listing = _list(tree, checkout, Path(), MAX_FILES)
    top = Path(tempfile.mkdtemp(dir=os.environ.get(protocol.COPIES_VARIABLE)))
    copy = _link_surroundings(checkout, top)
    for folder in listing.folders:
        (copy / folder).mkdir()
    for path, target in listing.links.items():
        is_inside = target.is_relative_to(checkout) and target != checkout / path
        (copy / path).symlink_to(copy / target.relative_to(checkout) if is_inside else target)
    room, large = MAX_BYTES, listing.large
    for path, status in sorted(listing.files.items(), key=lambda file: file[1].st_size):
        room -= status.st_size
        if room < 0 and path.suffix != ".py":
            large.append(path)
        else:
            _copy_file(tree / path, copy / path, status)
    for path in large:
        (copy / path).symlink_to((tree / path).resolve())
    log.debug("the scratch copy links to %d files and folders that are too large", len(large))
    encoded = json.loads(os.environ.get(protocol.DATA_VARIABLE, "[]"))
    shown = [codec.decode(DataFolder, each) for each in encoded]
    data_folders.link_into(copy, shown)
    if large or any(folder.place for folder in shown):
        copy_on_write.protect(copy, [checkout, *(Path(folder.path) for folder in shown)])
    return copy


def find_checkout(tree: Path) -> Path:
    """Return the checkout that `tree` stands for."""
    return Path(os.environ.get(protocol.CHECKOUT_VARIABLE, tree))


def list_import_folders(copy: Path) -> list[Path]:
    """Return the folders of the copy that must come before an installed copy of its packages."""
    checkout = find_checkout(copy)
    editable = (
        copy / Path(entry).relative_to(checkout)
        for entry in sys.path
        if Path(entry).is_relative_to(checkout) and "site-packages" not in entry
    )
    return [folder for folder in dict.fromkeys((copy / "src", copy, *editable)) if folder.is_dir()]


@dataclass
class _Listing:
    """A listing is what to copy of one folder, by paths from the root. Parents come first."""

    folders: list[Path] = field(default_factory=list)
    files: dict[Path, os.stat_result] = field(default_factory=dict)
    links: dict[Path, Path] = field(default_factory=dict)
    large: list[Path] = field(default_factory=list)
    has_python: bool = False

    def __len__(self) -> int:
        return len(self.folders) + len(self.files) + len(self.links) + len(self.large)

    def extend(self, other: "_Listing") -> None:
        self.folders += other.folders
        self.files |= other.files
        self.links |= other.links
        self.large += other.large
        self.has_python |= other.has_python


def _list(tree: Path, checkout: Path, folder: Path, room: int) -> _Listing:
    """List a folder. After `room` entries, the folders that are left count as too large."""
    names = _list_names(tree / folder)
    is_patched = (tree / folder).resolve() != (checkout / folder).resolve()
    is_code = is_patched or folder == Path() or any(name.endswith(".py") for name in names)
    listing = _Listing([folder], has_python=is_code)
    for path in (folder / name for name in names if name != "__pycache__"):
        source = tree / path
        with ignoring(f"copying {source}", FileNotFoundError, PermissionError):
            # A patched layout links to each part of the checkout that it leaves unchanged.
            if not is_patched or (source.is_symlink() and source.readlink() == checkout / path):
                source = checkout / path
            status = source.lstat()
            if stat.S_ISLNK(status.st_mode):
                listing.links[path] = source.readlink()
            elif stat.S_ISREG(status.st_mode):
                listing.files[path] = status
            elif stat.S_ISDIR(status.st_mode) and _is_linked(source):
                listing.links[path] = source
            elif stat.S_ISDIR(status.st_mode) and len(listing) > room and source == checkout / path:
                listing.large.append(path)
            elif stat.S_ISDIR(status.st_mode):
                listing.extend(_list(tree, checkout, path, room - len(listing)))
        if not listing.has_python and len(listing) > MAX_DATA_FILES:
            return _Listing(large=[folder])
    return listing


def _list_names(folder: Path) -> list[str]:
    with ignoring(f"listing {folder}", PermissionError):  # Landlock shows no folder above ours
        return sorted(entry.name for entry in folder.iterdir())
    return []


def _is_linked(folder: Path) -> bool:
    """Tell whether a folder is a tool's or kernelopt's own, and so no part of the project."""
    copies = Path(os.environ.get(protocol.COPIES_VARIABLE, "/"))
    is_environment = any(os.access(folder / marker, os.F_OK) for marker in _ENVIRONMENT_MARKERS)
    return folder.name in _LINKED or is_environment or folder == copies.parent.parent


def _link_surroundings(checkout: Path, top: Path) -> Path:
    """Return the copy's path, from which `../data` leads where it does from the checkout."""
    original, mirror = Path("/"), top
    for part in checkout.parts[1:]:
        mirror.mkdir(exist_ok=True)
        for name in _list_names(original):
            if name != part:
                (mirror / name).symlink_to(original / name)
        original, mirror = original / part, mirror / part
    return mirror


def _copy_file(source: Path, destination: Path, status: os.stat_result) -> None:
    with ignoring(f"copying {source}", FileNotFoundError, PermissionError):  # a hidden dotfile
        shutil.copyfile(source, destination)
        if status.st_mode & stat.S_IXUSR:
            destination.chmod(status.st_mode | stat.S_IWUSR)
        os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))
