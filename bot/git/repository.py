"""Wraps git's plumbing commands. Nothing here touches a working tree or its index."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.core import codec, temporary
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.store.rundir import Patch, check_patch_path

BOT_NAME = "kernelopt[bot]"
BOT_EMAIL = "bot@kernelopt.invalid"

_BOT_IDENTITY = {
    "GIT_AUTHOR_NAME": BOT_NAME,
    "GIT_AUTHOR_EMAIL": BOT_EMAIL,
    "GIT_COMMITTER_NAME": BOT_NAME,
    "GIT_COMMITTER_EMAIL": BOT_EMAIL,
}
_SEAL = "\n\nKernelopt-Seal: "
_REGULAR, _EXECUTABLE, _SYMLINK, _SUBMODULE = "100644", "100755", "120000", "160000"
_OVERRIDES = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "i18n.commitEncoding=UTF-8",
)
# Git sets these for its hooks, and they would point us at another repository.
_LOCATION_VARIABLES = {"GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX"}


class GitError(CouldNotRun):
    """A git command failed. The message ends with what git said."""

    def __init__(self, command: str, status: int, stderr: str) -> None:
        super().__init__(f"git {command} failed: {stderr}")
        self.status = status
        self.stderr = stderr


@dataclass(frozen=True)
class Entry:
    mode: str
    id: str

    @property
    def is_file(self) -> bool:
        return self.mode in (_REGULAR, _EXECUTABLE)


@dataclass(frozen=True)
class Change:
    """A change holds a file's path before and after, with None where it did not exist."""

    old: str | None
    new: str | None

    @property
    def path(self) -> str:
        return self.new or self.old or ""


@dataclass(frozen=True)
class Repository:
    """A repository is read and written by commit, and nothing is ever checked out in it."""

    path: Path  # the top of a working tree, or a bare repository

    @classmethod
    def discover(cls, folder: Path) -> "Repository":
        try:
            to_root = cls(folder).run_text("rev-parse", "--show-cdup")
        except GitError as error:
            raise BadInput(f"cannot use {folder} as a repository: {error.stderr}") from None
        return cls((folder / to_root).resolve())

    def run(
        self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None
    ) -> bytes:
        """Run a git command with hooks turned off, and return its output."""
        with self._start(arguments, env) as process:
            stdout, stderr = process.communicate(stdin)
        if process.returncode:
            message = stderr.decode(errors="replace").strip()
            raise GitError(arguments[0], process.returncode, message)
        return stdout

    def run_text(
        self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None
    ) -> str:
        return os.fsdecode(self.run(*arguments, stdin=stdin, env=env)).rstrip("\n")

    def find(self, ref: str) -> str | None:
        """Return the commit that `ref` names, if there is one."""
        with ignoring(f"looking for the commit {ref}", GitError):
            return self.run_text("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        return None

    def resolve(self, ref: str) -> str:
        sha = self.find(ref)
        if sha is None or not sha.isalnum():  # git answers ^REF with ^SHA
            raise BadInput(f"unknown ref {ref!r} in {self.path}")
        return sha

    def merge_base(self, first: str, second: str) -> str:
        try:
            return self.run_text("merge-base", "--end-of-options", first, second)
        except GitError as error:
            if error.status != 1:
                raise
        shallow = self.run_text("rev-parse", "--is-shallow-repository") == "true"
        hint = ": the clone is shallow, so run `git fetch --unshallow`" if shallow else ""
        raise BadInput(f"{first:.12} and {second:.12} have no common ancestor{hint}")

    def list_entries(self, sha: str, *paths: str) -> dict[str, Entry]:
        """Return a commit's files, links and submodules: all, or those at or under `paths`."""
        entries = {}
        for record in self._records("ls-tree", "-r", "-z", "--full-tree", sha, "--", *paths):
            header, _, path = record.partition("\t")
            mode, _, object_id = header.split()
            entries[path] = Entry(mode, object_id)
        return entries

    def read(self, sha: str, path: str) -> bytes | None:
        """Return a regular file's bytes at a commit, or None if there is no such file."""
        entry = self.list_entries(sha, path).get(path)
        return self.run("cat-file", "blob", entry.id) if entry and entry.is_file else None

    def read_blobs(self, entries: Iterable[Entry]) -> Iterator[bytes]:
        """Yield the stored bytes of each entry, in order, from one git process."""
        with self._start(("cat-file", "--batch")) as process:
            assert process.stdin and process.stdout
            for entry in entries:
                process.stdin.write(f"{entry.id}\n".encode())
                process.stdin.flush()
                header = process.stdout.readline().split()
                if len(header) != 3:
                    raise CouldNotRun(f"the object {entry.id} is missing from {self.path}")
                yield process.stdout.read(int(header[2]))
                process.stdout.read(1)

    def diff(self, old_sha: str, new_sha: str) -> list[Change]:
        records = self._records("diff-tree", "-r", "-z", "--name-status", "-M", old_sha, new_sha)
        changes = []
        for status in records:
            old = next(records)
            new = next(records) if status.startswith("R") else old
            changes.append(Change(None if status == "A" else old, None if status == "D" else new))
        return changes

    def identify(self, sha: str) -> str:
        """Return a commit's tree and parents, which is what two copies of it have in common."""
        return self.run_text("rev-parse", f"{sha}^{{tree}}", f"{sha}^@")

    def is_bot_commit(self, sha: str) -> bool:
        """Return whether the bot made the commit, and nobody has amended or rebased it since."""
        author, committer, message = self._read_commit(sha)
        return author == committer == BOT_EMAIL or message == self.seal_message(sha)

    def seal_message(self, sha: str) -> str:
        """Return the commit's message, with a trailer that hashes the message and the content.

        GitHub puts its own names on a commit that it signs, so the trailer says that it is ours.
        """
        message = self._read_commit(sha)[2].partition(_SEAL)[0]
        return f"{message}{_SEAL}{codec.digest([self.identify(sha), message])}"

    @contextlib.contextmanager
    def export(self, sha: str) -> Iterator[Path]:
        """Write exactly the commit's bytes to a temporary folder.

        `git archive` and `git checkout` would apply attributes and filters, and a patch made from
        converted files would rewrite every line of them.
        """
        with temporary.folder() as root:
            self._write_tree(sha, root)
            yield root

    def commit_patch(self, parent_sha: str, patch: Patch, message: str) -> str:
        """Commit `patch` on top of its parent, and return the SHA. No ref points to it yet."""
        for path in patch:
            check_patch_path(path)
        existing = self.list_entries(parent_sha)
        updates = b"".join(self._stage(path, patch[path], existing) for path in patch)
        with temporary.folder() as folder:
            env = {"GIT_INDEX_FILE": f"{folder}/index"}
            self.run("read-tree", parent_sha, env=env)
            self.run("update-index", "-z", "--index-info", stdin=updates, env=env)
            tree = self.run_text("write-tree", env=env)
        body = redact(message).rstrip("\n").encode(errors="replace") + b"\n"
        command = ("commit-tree", "--no-gpg-sign", "-p", parent_sha, tree)
        return self.run_text(*command, stdin=body, env=_BOT_IDENTITY)

    def _read_commit(self, sha: str) -> list[str]:
        """Return the author's address, the committer's address and the message."""
        listed = self.run_text("rev-list", "-1", "--format=%ae%x00%ce%x00%B", sha)
        return listed.partition("\n")[2].split("\0", 2)

    def _stage(self, path: str, content: bytes | None, existing: Mapping[str, Entry]) -> bytes:
        # Git would silently replace a link, a submodule or a file that is in the way.
        in_the_way = [parent for parent in map(str, Path(path).parents) if parent in existing]
        if in_the_way or (path in existing and not existing[path].is_file):
            raise BadInput(f"cannot patch {path}: it is a link, or is not in an ordinary folder")
        blob = self.run_text("hash-object", "-w", "--no-filters", "--stdin", stdin=content or b"")
        mode = existing[path].mode if path in existing else _REGULAR
        return os.fsencode(f"{0 if content is None else mode} {blob}\t{path}\0")

    def _write_tree(self, sha: str, root: Path) -> None:
        entries = self.list_entries(sha)
        # Folders first, and no file is opened twice: nothing can be written through a link.
        for path in entries:
            if {"", ".", "..", ".git"} & set(path.lower().split("/")):
                raise BadInput(f"commit {sha:.12} holds the unsafe path {path!r}")
            (root / path).parent.mkdir(parents=True, exist_ok=True)
        stored = {path: entry for path, entry in entries.items() if entry.mode != _SUBMODULE}
        for path, content in zip(stored, self.read_blobs(stored.values()), strict=True):
            if stored[path].mode == _SYMLINK:
                (root / path).symlink_to(os.fsdecode(content))
                continue
            with (root / path).open("xb") as file:
                file.write(content)
            (root / path).chmod(0o755 if stored[path].mode == _EXECUTABLE else 0o644)
        for path in entries.keys() - stored.keys():
            (root / path).mkdir()
            submodule = Repository(self.path / path)
            if (submodule.path / ".git").exists() and submodule.find(entries[path].id):
                submodule._write_tree(entries[path].id, root / path)

    def _records(self, *arguments: str) -> Iterator[str]:
        return iter(os.fsdecode(self.run(*arguments)).split("\0")[:-1])

    def _start(
        self, arguments: tuple[str, ...], env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        inherited = {name: os.environ[name] for name in os.environ.keys() - _LOCATION_VARIABLES}
        fixed = {
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_TERMINAL_PROMPT": "0",
            "LC_ALL": "C",
        }
        overrides = [word for override in _OVERRIDES for word in ("-c", override)]
        try:
            return subprocess.Popen(
                ["git", "-C", self.path, *overrides, *arguments],
                env={**inherited, **fixed, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except FileNotFoundError:
            raise CouldNotRun("git is not installed, or is not on PATH") from None
