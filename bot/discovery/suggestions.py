"""Suggests commands that are likely to run a repository's models or kernels. It runs nothing."""

import posixpath
import re
import shlex
from collections.abc import Iterator

from kernelopt.bot.discovery import shell
from kernelopt.bot.discovery.graphs import build_graph
from kernelopt.bot.discovery.tree import SourceTree, is_test

MAX_OF_A_KIND = 3
FEW_KERNEL_FILES = 5

# In the order in which they are suggested.
_SCRIPT_WORDS = ("train", "finetune", "main", "generate", "infer", "sample", "bench", "run", "eval")
_FRAMEWORKS = ("torch", "transformers", "lightning", "diffusers")
_KERNEL_DECORATORS = ("@triton.jit", "@helion.kernel")
_EXERCISE = re.compile(r"(?:test|bench|benchmark)_(\w+)\.py")
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate")
_PLACEHOLDER = re.compile(r"[$<\[{]|\.\.\.")
_FILE_NAME = re.compile(r"(?<![\w/.-])[\w/-]+\.[a-z]\w*(?![\w.=])")


def suggest_commands(tree: SourceTree, *, has_gpu: bool) -> list[str]:
    """Return some scripts, and the tests and benchmarks that are named after a kernel's file."""
    exercises = _find_exercises(tree)
    tests = [shlex.join(["pytest", path]) for path in exercises if is_test(path)]
    benchmarks = [shlex.join(["python", path]) for path in exercises if not is_test(path)]
    with_torch = tree.paths.intersection(tree.grep(*_FRAMEWORKS)).difference(exercises)
    scripts = [path for path in with_torch if _rank_script(path) and not is_test(path)]
    documented = list(_list_documented(tree))
    programs = [
        shlex.join(next((words for words in documented if path in words), ["python", path]))
        for path in sorted(scripts, key=_rank_script)
    ]
    # Benchmarks have the realistic sizes, but seldom run without a GPU.
    kinds = [benchmarks, tests] if has_gpu else [tests, benchmarks]
    # A library of kernels has scripts too, but only as examples.
    is_library = all("/" in path.removeprefix("src/") for path in scripts)
    ordered = [*kinds, programs] if is_library else [programs, *kinds]
    return [command for kind in ordered for command in kind[:MAX_OF_A_KIND]]


def _rank_script(path: str) -> tuple[int | str, ...]:
    """Return a script's sort key, or nothing if its name is not that of a script."""
    folder, name = posixpath.split(path.removeprefix("src/"))
    words = re.split(r"[_.-]", name)
    kinds = [at for at, word in enumerate(_SCRIPT_WORDS) if re.match(rf"(pre)?{word}", words[0])]
    is_library = words[0].endswith(("er", "or")) or not {"utils", "configs"}.isdisjoint(words)
    if not kinds or is_library or re.search(r"(^|/)configs?(/|$)", folder):
        return ()
    return path.removeprefix("src/").count("/"), kinds[0], path


def _find_exercises(tree: SourceTree) -> list[str]:
    """Return the tests and benchmarks of kernels. Short ones come first: they need the least."""
    kernel_files = set(tree.grep(*_KERNEL_DECORATORS))
    paths = [path for path in tree.paths if _EXERCISE.fullmatch(posixpath.basename(path))]
    graph = tree.trace_imports(paths if kernel_files else ())
    lengths = {path: len(text) for path, text in tree.read_text([*paths, *kernel_files])}
    costs = {}
    for path in graph.keys() & paths:
        imported = build_graph([path], lambda file: graph[file].used if file in graph else ())
        subject = _EXERCISE.sub(r"\1", posixpath.basename(path))
        reached = kernel_files.intersection(imported)
        named = [file for file in reached if subject in file.removesuffix(".py").split("/")[-2:]]
        # With few kernels, an import is evidence enough. With many, a package imports them all.
        if subjects := named or (reached if len(kernel_files) <= FEW_KERNEL_FILES else ()):
            costs[path] = lengths[path] + sum(lengths[file] for file in subjects)
    return sorted(costs, key=lambda path: ("util" in path, costs[path], path))


def _list_documented(tree: SourceTree) -> Iterator[list[str]]:
    """Yield the README's commands that have no placeholder, and name no file that is missing."""
    for _, text in tree.read_any(["README.md", "README.rst"]):
        for line in text.replace("\\\n", " ").splitlines():
            code = line.strip().removeprefix("$ ")
            if code.startswith(_LAUNCHERS) and not _PLACEHOLDER.search(code):
                for words in shell.split_commands(code):
                    if tree.entries.keys() >= set(_FILE_NAME.findall(" ".join(words))):
                        yield words
