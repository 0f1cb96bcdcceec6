"""Lists the targets of one commit. Inputs are never guessed, so a model with none is skipped."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from kernelopt.bot.discovery import kernels, source
from kernelopt.bot.discovery.inputs import InputFinder
from kernelopt.bot.discovery.tree import SourceTree, find_dependents, is_test
from kernelopt.bot.git.repository import Repository
from kernelopt.engine import config as config_file
from kernelopt.engine.backends.handwritten.commands import attach_commands
from kernelopt.engine.config import CONFIG_PATHS, Config
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Target


def load_config(repo: Repository, sha: str) -> Config:
    return find_config(repo, sha) or Config()


def find_config(repo: Repository, sha: str) -> Config | None:
    return config_file.find(lambda path: repo.read(sha, path))


def select_targets(
    repo: Repository, sha: str, config: Config, paths: Sequence[str] = ()
) -> tuple[Target, ...]:
    """Return the targets that files, folders or `FILE:FACTORY` names select, or else all."""
    tree = SourceTree(repo, sha)
    known = list_known(tree, config)
    if not paths:
        return tuple(known)
    known += [attach_commands(t, config) for t in kernels.find_defined(tree, _expand(paths, tree))]
    return deduplicate(target for path in paths for target in _select(path, tree, known))


def deduplicate(targets: Iterable[Target]) -> tuple[Target, ...]:
    return tuple({target.name: target for target in targets}.values())


def suggest_factories(tree: SourceTree) -> list[Target]:
    """Return the models that have inputs: KernelBench files, and what look like factories."""
    targets = list_known(tree, Config())
    uses_torch = {path for path in tree.grep("torch") if not is_test(path)}
    for path, content in tree.read(sorted(uses_torch - {target.path for target in targets})):
        found = source.find_factories(content or b"")
        targets += [Target(f"{path}:{name}", path, factory=name) for name in found]
    return targets


def format_config_entry(path: str, factory: str = "build") -> str:
    model = f"{path}:{factory}"
    return f"  - model: {model if re.fullmatch(r'[A-Za-z0-9_./:-]+', model) else json.dumps(model)}"


def list_known(tree: SourceTree, config: Config) -> list[Target]:
    """Return the config's targets, and the files in KernelBench's form."""
    configured = {target.path for target in config.targets if not target.skip_reason}
    files = tree.read(path for path in tree.grep("get_init_inputs") if path not in configured)
    found = [path for path, content in files if source.is_kernelbench(content or b"")]
    return [*config.targets, *(Target(name=path, path=path) for path in found)]


def _expand(names: Iterable[str], tree: SourceTree) -> set[str]:
    paths = {
        config_file.parse_model(n).path if ".py:" in n else posixpath.normpath(n) for n in names
    }
    prefixes = tuple("" if path == "." else f"{path}/" for path in paths)
    return {file for file in tree.paths if file in paths or file.startswith(prefixes)}


def _select(name: str, tree: SourceTree, known: Sequence[Target]) -> list[Target]:
    if exact := [target for target in known if target.name == name]:
        return exact
    explicit = config_file.parse_model(name) if ".py:" in name else None
    files = _expand([name], tree)
    if not files:
        raise BadInput(f"no Python file or folder of that name at this commit: {name}")
    if explicit:
        return [next((target for target in known if target.name == explicit.name), explicit)]
    if inside := [target for target in known if target.path in files]:
        return inside
    finder = InputFinder(tree)
    inputs = [finder.find(target).all for target in known]
    reached = find_dependents(tree.trace_imports(set().union(*inputs)), files)
    importers = [target for target, own in zip(known, inputs, strict=True) if own & reached]
    if targets := importers or list_skipped(tree, files):
        return targets
    raise BadInput(f"{name} holds no model or kernel, and no target imports it")


def list_skipped(
    tree: SourceTree, paths: Iterable[str], proposed: Collection[str] = ()
) -> list[Target]:
    """Return a skipped target for each of these files that defines a module."""
    targets = []
    for path, content in tree.read(sorted(path for path in paths if not is_test(path))):
        if content and (classes := source.find_module_classes(content)):
            factories = source.find_factories(content)
            reason = _explain_skip(path, classes, factories, awaits_merge=path in proposed)
            targets.append(Target(name=path, path=path, skip_reason=reason))
    return targets


def _explain_skip(
    path: str, classes: Sequence[str], factories: Sequence[str], awaits_merge: bool
) -> str:
    names = ", ".join(classes[:3]) + (f" and {len(classes) - 3} more" if classes[3:] else "")
    if awaits_merge:
        return (
            f"no inputs are known for {names} yet: the config comes from the base branch, so "
            f"this change's entry in {CONFIG_PATHS[0]} counts once it is merged"
        )
    if factories:
        entries = "\n".join(format_config_entry(path, factory) for factory in factories)
        return (
            f"no listed factory builds {names}. Add these lines to {CONFIG_PATHS[0]}:\n"
            f"targets:\n{entries}"
        )
    return (
        f"no inputs are known for {names}. Run `kernelopt init -- COMMAND` with a script that "
        f"calls it. Or add a function build() that returns (module, inputs), and these lines "
        f"to {CONFIG_PATHS[0]}:\ntargets:\n{format_config_entry(path)}"
    )
