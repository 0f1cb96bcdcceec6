"""Tries the command that `init` was given, says what it found, and lists it as a target."""

import argparse
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernelopt.bot.discovery import shell
from kernelopt.bot.discovery.needs import Needs, find_needs
from kernelopt.bot.git.repository import Repository
from kernelopt.cli import flags, output, paths
from kernelopt.cli.init import config_file
from kernelopt.cli.init.workflows import Runner
from kernelopt.engine import config
from kernelopt.engine.backends.handwritten.tryout import try_command
from kernelopt.engine.config import editing
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.redaction import is_secret_name, redact
from kernelopt.engine.core.types import DataFolder, Host, Target
from kernelopt.engine.processes.sandbox import data

MAX_SHOWN = 20
_KINDS = {"model": "model", "triton": "Triton kernel", "helion": "Helion kernel"}


def set_up(repo: Repository, args: argparse.Namespace) -> tuple[list[str], Runner]:
    """Return the user's next steps, and what a runner needs. If it cannot run, write nothing."""
    root, words = repo.path, list(args.command)
    if found := _split_interpreter(words[0]):  # the config names no interpreter
        args.python, words[0] = args.python or found[0], found[1]
    line = _make_portable(words, root)
    host, settings = flags.read_host(args, root), config.load(root).settings
    tried = try_command(
        root, line, host, flags.read_settings(args, settings).budget_s, output.progress
    )
    if all(target.skip_reason for target in tried.targets):
        reasons = "\n".join(dict.fromkeys(str(target.skip_reason) for target in tried.targets))
        raise BadInput(f"`{line}` ran, but it has nothing to search: {reasons}")
    output.say(_format_list(f"`{line}` runs:", [*map(_describe, tried.targets)]))
    listed = next((target for target in config.load(root).targets if target.name == line), None)
    runs_model = any(target.kind == "model" for target in tried.targets)
    needs = find_needs(
        repo, listed or config.command_target(line), tried.read, runs_model=runs_model
    )
    unshown = [folder for folder in _find_data(root, line, needs) if not _is_shown(folder, host)]
    if unshown:
        places = [folder.place or folder.path for folder in unshown]
        output.say(_format_list("It uses data that git does not have, which needs --data:", places))
    steps = _list_target(root, line, listed, needs)
    if needs.uncommitted:
        steps.append(f"Commit what it reads: {shlex.join(needs.uncommitted[:MAX_SHOWN])}")
    given = _format_flags(replace(host, data=(*host.data, *unshown)), root)
    search = shlex.join(["kernelopt", "optimize", *given, "--", *words])
    branch = shlex.join(["kernelopt", "pr", "--base", _name_branch(repo), *given])
    sandbox = "" if host.image else " --sandbox auto"
    steps += [f"Search it now: {search}", f"Search a branch as the bot will: {branch}{sandbox}"]
    return steps, Runner(None if host.image else host.python, host.data, tuple(unshown))


def _split_interpreter(program: str) -> tuple[str, str] | None:
    """For a path such as `.venv/bin/torchrun`, return its interpreter and the program's name."""
    if re.fullmatch(r"\S*/python[\d.]*", program):
        return program, "python"
    found = re.fullmatch(r"(\S*/)bin/([\w.-]+)", program)
    if found and any(Path(found[1], marker).exists() for marker in ("pyvenv.cfg", "conda-meta")):
        return f"{found[1]}bin/python", found[2]
    return None


def _make_portable(words: Sequence[str], root: Path) -> str:
    """Return the shell line that does the same from the root of any checkout."""
    here = Path.cwd() if Path.cwd().is_relative_to(root) else root
    inside = re.compile(rf"(?<![\w./-]){re.escape(str(root))}(/|(?![\w.-]))")
    up = os.path.relpath(root, here)
    relative = [inside.sub(lambda found: up + found[1], word) for word in words]
    line = paths.join_command(relative, root, here)
    names = re.findall(r"(?:^|\s)([A-Z_][A-Z\d_]*)=\S", line)
    if redact(line) != line or any(map(is_secret_name, names)):
        raise BadInput("the command seems to hold a secret, which must not go into the config")
    return line


def _describe(target: Target) -> str:
    facts = [_KINDS[target.kind]]
    if target.kind == "model":
        facts.append("forward and backward" if target.train else "no gradients")
        facts += [f"autocast to {target.autocast}"] if target.autocast else []
        facts += [f"{key}={value}" for key, value in target.compile.items()]
    note = f"\n    It cannot be searched: {target.skip_reason}" if target.skip_reason else ""
    if target.compile_hint:
        note += f"\n    It is not compiled. To get replacements, {target.compile_hint}."
    return f"{target.name} ({', '.join(facts)}){note}"


def _list_target(root: Path, line: str, listed: Target | None, needs: Needs) -> list[str]:
    """Add the target to the config, and return what is left for the user to add."""
    entry = {"command": line} | ({"paths": [*needs.paths]} if needs.paths else {})
    if listed is None:
        if needs.paths:
            lead = "It also reads these, so a change to them will run it too:"
            output.say(_format_list(lead, needs.paths))
        config_file.add(root, entry)
        return []
    output.say("The config lists this command already.")
    if needs.paths == listed.paths:
        return []
    return [f"It reads more files than its entry names. Use:\n{editing.format_entry(entry, 5)}"]


def _find_data(root: Path, line: str, needs: Needs) -> Iterator[DataFolder]:
    """Yield the ignored files that it read, and what its arguments name outside the checkout."""
    yield from (DataFolder(str(root / place), place) for place in needs.data)
    arguments = (word for words in shell.split_commands(line) for word in words[1:])
    for value in dict.fromkeys(word.rpartition("=")[2] for word in arguments):
        if value.startswith("/") and not value.startswith(("/dev/", "/usr/", "/bin/")):
            with ignoring(f"taking {value} for data", BadInput):
                yield data.parse(value)


def _is_shown(folder: DataFolder, host: Host) -> bool:
    return any(Path(folder.path).is_relative_to(shown.path) for shown in host.data)


def _format_flags(host: Host, root: Path) -> list[str]:
    words = ["--image", host.image] if host.image else []
    words += ["--python", host.python] if host.python else []
    for folder in host.data:
        is_at_home = folder.place and Path(folder.path) == root / folder.place
        words += ["--data", os.path.relpath(folder.path) if is_at_home else data.spell(folder)]
    return words


def _name_branch(repo: Repository) -> str:
    """Return the branch that pull requests are likely to be made for."""
    return next((name for name in ("main", "master") if repo.find(name)), "BRANCH")


def _format_list(lead: str, items: Sequence[str]) -> str:
    more = [f"and {len(items) - MAX_SHOWN} more"] if items[MAX_SHOWN:] else []
    return "\n".join([lead, *(f"  {item}" for item in (*items[:MAX_SHOWN], *more))])
