"""Shows the user's files with a patch on top. The files themselves are never written to."""

import difflib
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.store.rundir import Patch, check_patch_path


@dataclass(frozen=True)
class Checkout:
    """A checkout keeps each file as first read, so that a patch never undoes a later save."""

    root: Path  # resolved
    patch: Patch = field(default_factory=dict)
    _snapshot: dict[str, bytes | None] = field(default_factory=dict, repr=False, compare=False)

    @property
    def original(self) -> "Checkout":
        return replace(self, patch={})

    def read(self, path: str) -> bytes | None:
        if path in self.patch:
            return self.patch[path]
        if path not in self._snapshot:
            self._snapshot[path] = self._read_from_disk(path)
        return self._snapshot[path]

    def list_files(self, folder: PurePosixPath) -> list[str]:
        """Return the names of the files that lie directly in a folder."""
        names = {file.name for file in (self.root / folder).glob("*") if file.is_file()}
        for path, content in self.patch.items():
            if (file := PurePosixPath(path)).parent == folder:
                (names.discard if content is None else names.add)(file.name)
        return sorted(names)

    def follow_line(self, source: str) -> str:
        """Return where a FILE:LINE of the original files is, once the patch has moved it."""
        path, _, line = source.rpartition(":")
        if path in self.patch:
            old, new = _lines(self.original.read(path)), _lines(self.patch[path])
            for before, after, count in difflib.SequenceMatcher(
                None, old, new
            ).get_matching_blocks():
                if before < int(line) <= before + count:
                    return f"{path}:{int(line) + after - before}"
        return source

    def hash_file(self, path: str) -> str:
        """Return the file's SHA-256, or "" if it cannot be read. A missing file counts as empty."""
        with ignoring(f"hashing {path}", BadInput):  # such as a link that leads out of the checkout
            return hashlib.sha256(self.read(path) or b"").hexdigest()
        return ""

    def find_edit_obstacle(self, path: str) -> str | None:
        """Return why a patch cannot edit this source file, or None if it can."""
        if (self.root / path).resolve() != self.root / path:
            return "it is reached through a link"
        try:
            check_patch_path(path)
            (self.read(path) or b"").decode()
        except (BadInput, UnicodeDecodeError) as error:
            return str(error)
        return None

    def changed_on_disk(self) -> list[str]:
        """Return the patched files that were saved again since they were read."""
        read = self.original.read
        return [path for path in sorted(self.patch) if read(path) != self._read_from_disk(path)]

    def _read_from_disk(self, path: str) -> bytes | None:
        file = (self.root / path).resolve()
        # This runs outside the sandbox, on paths and links that a pull request controls.
        if not file.is_relative_to(self.root):
            raise BadInput(f"{path} leads out of the checkout")
        return file.read_bytes() if file.is_file() else None

    def patched(self, patch: Patch) -> "Checkout":
        for path in patch:
            check_patch_path(path)
        return replace(self, patch={**self.patch, **patch})

    def trimmed(self) -> "Checkout":
        """Return this checkout without the patch's entries that equal the original files."""
        read = self.original.read
        return replace(self, patch={p: new for p, new in self.patch.items() if new != read(p)})

    def lay_out(self, destination: Path, copied: Iterable[str] = ()) -> Path:
        """Build the tree at `destination`, with links to all that is neither patched nor copied."""
        files = {path: self.read(path) for path in (*copied, *self.patch)}
        folders = {parent for path in files for parent in PurePosixPath(path).parents}
        for folder in sorted(folders):
            (destination / folder).mkdir(parents=True, exist_ok=True)
            original = self.root / folder
            for entry in original.iterdir() if original.is_dir() else ():
                path = folder / entry.name
                if path not in folders and str(path) not in files and entry.name != "__pycache__":
                    (destination / path).symlink_to(entry)
        for name, content in files.items():
            if content is not None:
                (destination / name).write_bytes(content)
        return destination

    def diff(self) -> bytes:
        """Return the patch in the form that `git apply` takes."""
        original, chunks = self.original, []
        for path in sorted(self.patch):
            before, after = original.read(path), self.patch[path]
            old = "/dev/null" if before is None else f"a/{path}"
            new = "/dev/null" if after is None else f"b/{path}"
            lines = difflib.diff_bytes(
                difflib.unified_diff, _lines(before), _lines(after), old.encode(), new.encode()
            )
            ending = b"\n\\ No newline at end of file\n"
            chunks += [line if line.endswith(b"\n") else line + ending for line in lines]
        return b"".join(chunks)


def walk_source_folders(root: Path) -> Iterator[tuple[PurePosixPath, list[str]]]:
    """Yield each folder with its files' names, but no hidden one, and no copy of the code."""
    for parent, children, files in os.walk(root):
        here = Path(parent)
        is_run = "patch.json" in files and "job.json" in files  # its patch was never applied
        copies = {"site-packages", *(["lib"] if here.name == "build" else [])}
        shown = (name for name in children if not name.startswith(".") and name not in copies)
        children[:] = [] if is_run else sorted(shown)
        yield PurePosixPath(here.relative_to(root).as_posix()), sorted(files)


def _lines(content: bytes | None) -> list[bytes]:
    return (content or b"").splitlines(keepends=True)
