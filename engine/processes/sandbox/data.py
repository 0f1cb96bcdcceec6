"""Reads which data folders the machine's owner shows to workers, and advises on missing ones."""

import posixpath
import re
from pathlib import Path

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import DataFolder
from kernelopt.engine.processes.sandbox import dotfiles, exposure

# Landlock denies a file that other sandboxes hide, and scripts often assert that theirs exists.
_MISSING_FILE = re.compile(
    r"FileNotFoundError|No such file or directory|PermissionError|does not exist"
    r"|assert .*\.(exists|is_?file|is_?dir)\("
)
_MISSING_FILE_ADVICE = (
    "If git does not track that file, show its folder with `--data DIR`, or the Action's `data` "
    "input. `--data PLACE=DIR` puts it at PLACE in the checkout. A fork gets no data."
)
_MISSING_WEIGHTS = re.compile(r"LocalEntryNotFoundError|OfflineModeIsEnabled|in the cached files")
_MISSING_WEIGHTS_ADVICE = (
    "A sandbox has no network. Download it beforehand, and set HF_HUB_CACHE to the folder that "
    "holds it, such as ~/.cache/huggingface/hub."
)


def parse(text: str, project: Path | None = None) -> DataFolder:
    """Return the folder that `DIR` or `PLACE=DIR` names. One inside `project` keeps its place."""
    place, name = _split(text)
    path = Path(posixpath.abspath(posixpath.expanduser(name)))
    if not name or not (posixpath.isdir(path) or posixpath.isfile(path)):
        raise BadInput(f"the data folder {name!r} is no folder or file on this machine")
    if not exposure.is_safe_to_show(path):
        raise BadInput(
            f"the data folder {path} cannot be read, or holds your home or temporary folder: "
            "name a folder inside it"
        )
    for link in exposure.links_to(path):
        if link.name in dotfiles.list_tracked(link.parent):
            raise BadInput(
                f"{link} is a link that git tracks, so any branch can point it elsewhere: name the "
                f"folder itself as data, if you mean {path.resolve()}"
            )
    if place is not None:
        place = posixpath.normpath(place)
        if place.partition("/")[0] in ("", ".", ".."):
            raise BadInput(f"in {text!r}, the part before = must be a folder inside the checkout")
    elif project and project.resolve() in (real := path.parent.resolve() / path.name).parents:
        place = real.relative_to(project.resolve()).as_posix()
    return DataFolder(str(path), place)


def _split(text: str) -> tuple[str | None, str]:
    """Return the place and the folder. Either may hold a `=`, as `split=train` does."""
    splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
    whole = (None, text)
    existing = (it for it in (whole, *splits) if posixpath.exists(posixpath.expanduser(it[1])))
    return next(existing, splits[0] if splits else whole)


def spell(folder: DataFolder) -> str:
    """Return the text from which `parse` makes this folder."""
    return f"{folder.place}={folder.path}" if folder.place else folder.path


def add_advice(error: str) -> str:
    """Return the error of the user's code, with the option that would have shown it its file."""
    if _MISSING_WEIGHTS.search(error):
        return f"{error}\n{_MISSING_WEIGHTS_ADVICE}"
    return f"{error}\n{_MISSING_FILE_ADVICE}" if _MISSING_FILE.search(error) else error
