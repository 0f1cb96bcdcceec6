"""The user's files with a patch on top. The files themselves are never written to."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kernelopt.engine.errors import BadInput
from kernelopt.engine.rundir import Patch, check_patch_path


@dataclass(frozen=True)
class Checkout:
    root: Path  # resolved
    patch: Patch = field(default_factory=dict)

    def read(self, path: str) -> bytes | None:
        if path in self.patch:
            return self.patch[path]
        file = (self.root / path).resolve()
        # This runs outside the sandbox, on paths and links that a pull request controls.
        if not file.is_relative_to(self.root):
            raise BadInput(f"{path} leads out of the checkout")
        return file.read_bytes() if file.is_file() else None

    def patched(self, patch: Patch) -> "Checkout":
        for path in patch:
            check_patch_path(path)
        return Checkout(self.root, {**self.patch, **patch})

    def trimmed(self) -> "Checkout":
        """Without the files that one change took away and another put back."""
        original = Checkout(self.root)
        changed = {path: new for path, new in self.patch.items() if new != original.read(path)}
        return Checkout(self.root, changed)

    def lay_out(self, destination: Path, copied: Iterable[str] = ()) -> Path:
        """Real files for what is patched or `copied`, and links to all the rest."""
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
        """In the form that `git apply` takes."""
        original, chunks = Checkout(self.root), []
        for path in sorted(self.patch):
            before, after = original.read(path), self.patch[path]
            old, new = (
                "/dev/null" if before is None else f"a/{path}",
                "/dev/null" if after is None else f"b/{path}",
            )
            lines = difflib.diff_bytes(
                difflib.unified_diff, _lines(before), _lines(after), old.encode(), new.encode()
            )
            ending = b"\n\\ No newline at end of file\n"
            chunks += [line if line.endswith(b"\n") else line + ending for line in lines]
        return b"".join(chunks)


def _lines(content: bytes | None) -> list[bytes]:
    return (content or b"").splitlines(keepends=True)
