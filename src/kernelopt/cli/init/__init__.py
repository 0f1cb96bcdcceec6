"""`kernelopt init` tries a command, and writes the config and the workflows for it."""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from kernelopt.bot.discovery.suggestions import suggest_commands
from kernelopt.bot.discovery.targets import suggest_factories
from kernelopt.bot.discovery.tree import SourceTree
from kernelopt.bot.git.repository import Repository
from kernelopt.cli import flags, output
from kernelopt.cli.init import command, config_file, workflows
from kernelopt.engine.core import gpus
from kernelopt.engine.core.errors import BadInput


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] [-- COMMAND…]"
    parser.epilog = "After --, give a command that runs your model or kernels, as you would run it."
    add = parser.add_argument
    add("stray", nargs="*", help=argparse.SUPPRESS)
    add("--repo", metavar="DIR", type=Path, default=Path(), help="the repository (default: here)")
    add("--action", metavar="OWNER/NAME@REF", help="kernelopt on GitHub (default: as installed)")
    add("--budget", metavar="TIME", help="how long trying the command may take, such as 10m")
    flags.add_host_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.stray:
        raise BadInput(f"give the command after --: kernelopt init -- {shlex.join(args.stray)}")
    if args.action and not re.fullmatch(r"[\w.-]+/[\w./-]+@[\w./-]+", args.action):
        raise BadInput(f"--action: {args.action!r} is not OWNER/NAME@REF")
    repo = Repository.discover(args.repo)
    if not (repo.path / ".git").exists():
        raise BadInput(f"{repo.path} has no working tree to write to")
    if args.command:
        steps, runner = command.set_up(repo, args)
    else:
        runner = workflows.Runner(args.python, flags.read_data(args, repo.path))
        steps = _set_up_without_command(repo)
    steps += workflows.write(repo.path, args.action, runner)
    steps.append("Commit these files to the default branch.")
    output.say("\n".join(["", "Next:", *(f"{n}. {step}" for n, step in enumerate(steps, 1))]))
    return 0


def _set_up_without_command(repo: Repository) -> list[str]:
    """Write a config with the committed factories, and return the step that adds a command."""
    head = repo.find("HEAD")
    tree = SourceTree(repo, head) if head else None
    found = suggest_factories(tree) if tree else []
    if found:
        output.say("\n".join(["Models with inputs:", *(f"  {target.name}" for target in found)]))
    config_file.create(repo.path, [{"model": target.name} for target in found if target.factory])
    commands = suggest_commands(tree, has_gpu=gpus.is_expected()) if tree else []
    return _suggest(commands, is_needed=not found)


def _suggest(commands: Sequence[str], *, is_needed: bool) -> list[str]:
    lead = "Add a command that runs your model or kernels at production's sizes"
    if not commands:
        return [f"{lead}: kernelopt init -- python train.py"] if is_needed else []
    lines = (f"     kernelopt init -- {line}" for line in commands)
    return ["\n".join([f"{lead}. These look likely, and none was tried:", *lines])]
