"""Finds the files that a target starts from: its script, what its arguments name, and `paths`."""

import fnmatch
import functools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import tomllib
from pathspec import PathSpec

from kernelopt.bot.discovery import shell
from kernelopt.bot.discovery.imports import ImportResolver, list_ancestors
from kernelopt.bot.discovery.tree import SourceTree, is_source
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Target

_SETTINGS_FILE = re.compile(r"\.(ya?ml|json|jsonnet|toml|gin|cfg|ini)$")
_SHELL_FILE = re.compile(r"(^|/)[^.]+$|\.(sh|bash|sbatch|slurm)$")
_PYTEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")
_PYTEST_EXCLUSIONS = ("--ignore", "--deselect", "--rootdir", "--cov")
_PYTEST = ("pytest", "py.test")
_SHELLS = ("sh", "bash", "zsh")
_WORD_WITH_DOT = re.compile(r"[\w/-]*+\.[\w./-]++")
_CODE_REFERENCE = re.compile(r"\w+([.:]\w+)+")  # such as `net.Net` or `net:build`


@dataclass
class Inputs:
    """These are a target's files, before imports are followed."""

    named: set[str] = field(default_factory=set)  # by its entry or its command line
    loaded: set[str] = field(default_factory=set)  # by `paths`, or by a name in a settings file

    @property
    def all(self) -> set[str]:
        return self.named | self.loaded


class InputFinder:
    """A finder errs towards too many files, since a missed one means a run that never happens."""

    def __init__(self, tree: SourceTree, removed: Collection[str] = ()) -> None:
        self._tree = tree
        self._files = {*tree.entries, *removed}
        self._resolver = ImportResolver(set(filter(is_source, self._files)))

    def find(self, target: Target) -> Inputs:
        inputs = Inputs()
        folders = [""]  # where a relative path may start, the likeliest first
        if target.is_command:
            self._follow_shell(target.commands[0], folders, inputs)
        else:
            inputs.named.add(target.path)
        if target.paths:
            inputs.loaded.update(
                PathSpec.from_lines("gitignore", target.paths).match_files(self._files)
            )
        folders += sorted({posixpath.dirname(path) for path in inputs.named if is_source(path)})
        self._follow_settings(folders, inputs)
        return inputs

    def _follow_shell(self, text: str, folders: list[str], inputs: Inputs) -> None:
        for words in shell.split_commands(text):
            if words[0] in ("cd", "pushd"):
                folders.insert(0, _join(folders[0], words[-1]))
                continue
            found = set(self._find_arguments(words, folders))
            scripts = sorted(filter(_SHELL_FILE.search, found - inputs.named))
            inputs.named |= found
            for path, script in self._tree.read_any(scripts):
                self._follow_shell(script, [*folders, posixpath.dirname(path)], inputs)
            for program, flag, code in zip(words, words[1:], words[2:], strict=False):
                if posixpath.basename(program) in _SHELLS and re.fullmatch(r"-[a-z]*c", flag):
                    self._follow_shell(code, [*folders], inputs)
                elif flag == "-c":
                    inputs.loaded |= self._resolver.scan(_inside(folders[0]), code).used

    def _find_arguments(self, words: Sequence[str], folders: Sequence[str]) -> Iterator[str]:
        """Yield the files that one command names. This holds for any launcher, such as torchrun."""
        is_pytest = any(posixpath.basename(word) in _PYTEST for word in words)
        tests: list[str] = []
        for before, word in zip(["", *words], words, strict=False):
            if is_pytest and (before in _PYTEST_EXCLUSIONS or word.startswith(_PYTEST_EXCLUSIONS)):
                continue
            if before in ("-m", "--module"):
                yield from self._find_module(folders, f"{word}.__main__", word)
            elif word in self._console_scripts:
                yield from self._find_code(self._console_scripts[word], folders)
            for value in word.partition("::")[0].rpartition("=")[2].split(","):
                if not (paths := self._expand(value, folders)):
                    yield from self._find_code(value, folders)
                for path in paths:
                    if is_pytest and (is_source(path) or path not in self._files):
                        tests.append(path)
                    else:
                        yield from self._list_read(path)
        if is_pytest:
            yield from self._list_collected(tests or folders[:1])

    def _follow_settings(self, folders: Sequence[str], inputs: Inputs) -> None:
        """Add the code and the other settings that settings files name, as Hydra's do."""
        seen: set[str] = set()
        while pending := set(filter(_SETTINGS_FILE.search, inputs.all)) - seen:
            seen |= pending
            for path, text in self._tree.read_any(pending):
                starts = [posixpath.dirname(path), *folders]
                for word in set(_WORD_WITH_DOT.findall(text)):
                    files = self._files.intersection(_join(start, word) for start in starts)
                    inputs.loaded.update(files or self._find_code(word, folders))

    def _expand(self, word: str, folders: Sequence[str]) -> list[str]:
        """Return the files or folders that a word or a glob stands for."""
        for path in (_join(folder, word) for folder in folders if word):
            if path in self._files or path in self._folders:
                return [path]
            if "*" in word and (matches := fnmatch.filter(self._files, path)):
                return matches
        return []

    def _list_read(self, path: str) -> Iterator[str]:
        """Yield a file itself, or what a program may read of a folder."""
        if path in self._files:
            yield path
        elif path:
            inside = (file for file in self._files if file.startswith(f"{path}/"))
            yield from (f for f in inside if _SETTINGS_FILE.search(f) or f == f"{path}/__main__.py")

    def _list_collected(self, selection: Sequence[str]) -> set[str]:
        """Return the files that pytest loads for these files and folders."""
        prefixes = tuple(posixpath.join(path, "") for path in selection)
        tests = {f for f in self._files if f.startswith(prefixes) and _PYTEST_FILE.search(f)}
        tests |= self._files.intersection(selection)
        above = {folder for test in tests for folder in list_ancestors(test)}
        return tests | self._files.intersection(_join(folder, "conftest.py") for folder in above)

    def _find_code(self, reference: str, folders: Sequence[str]) -> list[str]:
        """Return the file that defines something like `package.module.Class`, if there is one."""
        if not _CODE_REFERENCE.fullmatch(reference):
            return []
        parts = re.split("[.:]", reference)
        names = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        return self._find_module(folders, *names)

    def _find_module(self, folders: Sequence[str], *names: str) -> list[str]:
        found = (self._resolver.find_module(_inside(folder), 0, *names) for folder in folders)
        return [*filter(None, found)][:1]

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {folder for path in self._files for folder in list_ancestors(path)}

    @functools.cached_property
    def _console_scripts(self) -> dict[str, str]:
        """Return the function behind each program that the project installs."""
        for _, text in self._tree.read_any(["pyproject.toml"]):
            with ignoring("reading pyproject.toml", tomllib.TOMLDecodeError):
                match tomllib.loads(text):
                    case {"project": {"scripts": dict(scripts)}}:
                        return {name: str(function) for name, function in scripts.items()}
        return {}


def _join(folder: str, path: str) -> str:
    joined = posixpath.normpath(posixpath.join(folder, path))
    return "" if joined == "." else joined


def _inside(folder: str) -> str:
    """Return the path of an imaginary script, which imports as a program started there does."""
    return posixpath.join(folder, "__main__.py")
