"""`kernelopt optimize` searches for faster kernels for one model, or for what a command runs."""

import argparse
import re
import shlex
from dataclasses import replace
from pathlib import Path

from kernelopt.cli import flags, output, paths
from kernelopt.engine import config, optimize
from kernelopt.engine.codegen.schedules import list_rule_names
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Job, Target
from kernelopt.engine.store.rundir import RunDirectory


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] (FILE[:FACTORY] | --resume DIR | -- COMMAND…)"
    parser.epilog = "After --, give a script or a pytest selection that runs your kernels."
    add, what = parser.add_argument, parser.add_mutually_exclusive_group()
    model = "a file in KernelBench form, or a function in it that returns (module, inputs)"
    what.add_argument("model", nargs="?", metavar="FILE[:FACTORY]", help=model)
    add("stray", nargs="*", help=argparse.SUPPRESS)
    what.add_argument("--resume", metavar="DIR", type=Path, help="go on with an unfinished run")
    add("--root", metavar="DIR", type=Path, help="a command's project, or a resumed run's if moved")
    only = "try only this schedule rule on a model's kernels, to see what it does"
    add("--schedule", metavar="RULE", choices=list_rule_names(), help=only)
    flags.add_search_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.stray:
        command = shlex.join([args.model, *args.stray])
        raise BadInput(f"give one file, or a command after --: kernelopt optimize -- {command}")
    if [args.model, args.resume, args.command or None].count(None) != 2:
        raise BadInput("give one of FILE[:FACTORY], --resume DIR and -- COMMAND")
    if args.resume:
        directory = paths.resume_run_directory(args)
        job = _build_resumed_job(directory, args)
        result = directory.read_result() if directory.finished else None
        has_root = Path(job.root).is_dir()
        is_final = result is not None and all(target.is_final for target in result.targets)
        if result and is_final and not (result.needs_regating and has_root):
            if result.needs_regating:
                output.progress("Older gates passed this patch. To gate it again, give --root.")
            return output.finish(result, directory, args)
        if not has_root:
            raise BadInput(f"the run was made on {job.root}, which no longer exists: give --root")
    elif args.root and not args.command:
        raise BadInput("--root is for --resume, and for a command")
    else:
        job = _build_command_job(args) if args.command else _build_model_job(args)
        directory = paths.create_run_directory(args)
    output.announce(directory)
    result = optimize.run(job, directory, output.progress)
    output.say_how_to_apply(job, result, directory)
    return output.finish(result, directory, args)


def _build_model_job(args: argparse.Namespace) -> Job:
    name, colon, factory = args.model.rpartition(":")
    if not colon or not factory.isidentifier():
        name, factory = args.model, None
    file = paths.resolve_python_file(name)
    root = _find_project_root(file)
    path = file.relative_to(root).as_posix()
    target = Target(f"{path}:{factory}" if factory else path, path, factory=factory)
    return _build_job(args, root, target, [target.name])


def _build_command_job(args: argparse.Namespace) -> Job:
    here, words = Path.cwd(), args.command
    root = args.root.resolve() if args.root else _find_command_root(here, words)
    if not root.is_dir():
        raise BadInput(f"--root: {root} is not a folder")
    line = paths.join_command(words, root, here)
    return _build_job(args, root, config.command_target(line), ["--", *words])


def _build_job(args: argparse.Namespace, root: Path, target: Target, words: list[str]) -> Job:
    configured = config.load(root)
    if not target.is_command:
        target = next((known for known in configured.targets if known.name == target.name), target)
    settings, host = flags.read_settings(args, configured.settings), flags.read_host(args, root)
    command = shlex.join(["kernelopt", "optimize", *flags.list_search_flags(args), *words])
    return Job(str(root), (target,), settings, host, reproduce=command)


def _find_command_root(here: Path, words: list[str]) -> Path:
    """Return the current project, unless the script is elsewhere and imports nothing from it."""
    ours = _find_repository(here / "script.py") or here
    files = ((here / word.partition("::")[0]).resolve() for word in words)
    script = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    if script is None or script.is_relative_to(ours):
        return (script and _find_repository(script)) or ours
    imported = re.findall(r"^\s*(?:from|import)\s+(\w+)", script.read_text(errors="replace"), re.M)
    places = (f"{src}{name}{py}" for name in imported for src in ("", "src/") for py in ("", ".py"))
    return ours if any((ours / place).exists() for place in places) else _find_project_root(script)


def _find_repository(file: Path) -> Path | None:
    return next((p for p in file.parents if (p / ".git").exists() or config.exists(p)), None)


def _build_resumed_job(directory: RunDirectory, args: argparse.Namespace) -> Job:
    job = directory.read_job()
    if args.root:
        job = replace(job, root=str(args.root.absolute()))
    host = flags.read_resumed_host(args, job.host, Path(job.root))
    return replace(job, settings=flags.read_settings(args, job.settings), host=host)


def _find_project_root(file: Path) -> Path:
    """Return the repository around the file, or the folder that its package is imported from."""
    outside = (folder for folder in file.parents if not (folder / "__init__.py").is_file())
    return _find_repository(file) or next(outside)
