"""Keeps a command from writing through the links that a scratch copy has in place of large files.

It runs at the start of each of the command's Python processes, so it imports nothing of kernelopt.
"""

import fcntl
import functools
import importlib
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# These write from native code, which raises no audit event. Their second argument is the file.
_NATIVE_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"))
_PATH_COUNTS = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2}
_NATIVE_WRITE = "kernelopt.write"


def protect(copy: Path, originals: Iterable[Path]) -> None:
    """Have `install` guard each link in the copy that leads to or into one of `originals`."""
    _locate_list(copy).write_text(json.dumps([*map(str, originals)]))


def install(copy: Path) -> None:
    """From now on, replace a link by a copy just before this process writes through it."""
    if not _locate_list(copy).exists():
        return
    originals = json.loads(_locate_list(copy).read_text())

    def detach(name: object, *, is_kept: bool = True, only_parents: bool = False) -> None:
        if isinstance(name, str | bytes | os.PathLike):
            path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100
            _detach(path.parent if only_parents else path, copy, originals, is_kept=is_kept)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR):
                detach(args[0], is_kept=not args[2] & os.O_TRUNC)
        elif event in _PATH_COUNTS:
            for name in args[: _PATH_COUNTS[event]]:
                detach(name, only_parents=True)
        elif event in ("shutil.rmtree", "os.truncate", _NATIVE_WRITE):
            detach(args[0], is_kept=event != _NATIVE_WRITE)

    sys.addaudithook(audit)


def watch_native_writers(copy: Path) -> None:
    """Make the functions that save checkpoints tell `install`'s hook of their file."""
    for module_name, name in _NATIVE_WRITERS if _locate_list(copy).exists() else ():
        if importlib.util.find_spec(module_name.partition(".")[0]):
            module = importlib.import_module(module_name)
            setattr(module, name, _announce_file(getattr(module, name)))


def _announce_file(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def announcing(*args: Any, **kwargs: Any) -> Any:
        sys.audit(_NATIVE_WRITE, args[1] if args[1:] else kwargs.get("f"))
        return write(*args, **kwargs)

    return announcing


def _locate_list(copy: Path) -> Path:
    return copy.with_name(f"{copy.name}.kernelopt-originals")


def _detach(path: Path, copy: Path, originals: list[str], *, is_kept: bool) -> None:
    """Replace each guarded link on the way to `path`. Unless `is_kept`, a file starts empty."""
    for step in (*reversed(path.parents), path):
        if not (step.is_relative_to(copy) and step.is_symlink() and step.exists()):
            continue
        with _locate_list(copy).open() as lock:  # several ranks may write at once
            fcntl.flock(lock, fcntl.LOCK_EX)
            if step.is_symlink() and any(map(step.readlink().is_relative_to, originals)):
                _replace_link(step, is_kept=is_kept)
        if step.is_symlink():  # the user's own, which may lead to a guarded one
            onward = os.path.normpath(step.parent / step.readlink() / path.relative_to(step))
            return _detach(Path(onward), copy, originals, is_kept=is_kept)
    return None


def _replace_link(link: Path, *, is_kept: bool) -> None:
    original, partial = link.readlink(), link.with_name(".kernelopt-partial")
    if original.is_dir():
        partial.mkdir()
        for entry in original.iterdir():
            (partial / entry.name).symlink_to(entry)
        link.unlink()
    else:
        shutil.copyfile(original if is_kept else os.devnull, partial)
    partial.replace(link)
