"""`kernelopt optimize`: search for faster kernels for one model, or for what a command runs."""

import argparse
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from kernelopt.cli import shared
from kernelopt.cli.files import python_file, say_how_to_apply
from kernelopt.engine import config, optimize
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Job, Target
from kernelopt.engine.store.rundir import RunDirectory


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] (FILE[:FACTORY] | --resume DIR | -- COMMAND…)"
    parser.epilog = "After --, give a script or a pytest selection that runs your kernels."
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "model",
        nargs="?",
        metavar="FILE[:FACTORY]",
        help="a file in KernelBench form, or a function in it that returns (module, inputs)",
    )
    parser.add_argument("stray", nargs="*", help=argparse.SUPPRESS)
    what.add_argument("--resume", metavar="DIR", type=Path, help="go on with an unfinished run")
    parser.add_argument(
        "--root",
        metavar="DIR",
        type=Path,
        help="a command's project, or where a resumed run's is now",
    )
    shared.add_search_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.stray:
        command = shlex.join([arguments.model, *arguments.stray])
        raise BadInput(f"give one file, or a command after --: kernelopt optimize -- {command}")
    if [arguments.model, arguments.resume, arguments.command or None].count(None) != 2:
        raise BadInput("give one of FILE[:FACTORY], --resume DIR and -- COMMAND")
    if arguments.resume:
        directory = shared.resumed_run_directory(arguments)
        job = _resumed_job(directory, arguments)
        result = directory.read_result() if directory.finished else None
        has_root = Path(job.root).is_dir()
        is_final = result is not None and all(target.is_final for target in result.targets)
        if result and is_final and not (result.needs_regating and has_root):
            if result.needs_regating:
                shared.progress("Older gates passed this patch. To gate it again, give --root.")
            return shared.finish(result, directory, arguments)
        if not has_root:
            raise BadInput(f"the run was made on {job.root}, which no longer exists: give --root")
    elif arguments.root and not arguments.command:
        raise BadInput("--root is for --resume, and for a command")
    else:
        job = _command_job(arguments) if arguments.command else _new_job(arguments)
        directory = shared.new_run_directory(arguments)
    shared.announce(directory)
    result = optimize.run(job, directory, shared.progress)
    say_how_to_apply(job, result, directory)
    return shared.finish(result, directory, arguments)


def _new_job(arguments: argparse.Namespace) -> Job:
    name, colon, factory = arguments.model.rpartition(":")
    if not colon or not factory.isidentifier():
        name, factory = arguments.model, None
    file = python_file(name)
    root = project_root(file)
    path = file.relative_to(root).as_posix()
    configured = config.load(root)
    target = Target(f"{path}:{factory}" if factory else path, path, factory=factory)
    target = next((known for known in configured.targets if known.name == target.name), target)
    llm = ["--llm", arguments.llm] if arguments.llm else []
    return Job(
        root=str(root),
        targets=(target,),
        settings=shared.settings_from(arguments, configured.settings),
        host=shared.host_from(arguments),
        reproduce=shlex.join(["kernelopt", "optimize", target.name, *llm]),
    )


def _command_job(arguments: argparse.Namespace) -> Job:
    here, words = Path.cwd(), arguments.command
    root = arguments.root.resolve() if arguments.root else _command_root(here, words)
    if not root.is_dir():
        raise BadInput(f"--root: {root} is not a folder")
    line = words[0] if len(words) == 1 else shlex.join(words)
    if not line.strip():
        raise BadInput("the command after -- is empty")
    if words[0].endswith(".py") and Path(words[0]).is_file() and not shutil.which(words[0]):
        raise BadInput(f"{words[0]} is not a program: give -- python {line}")
    if here != root:
        line = f"cd {shlex.quote(os.path.relpath(here, root))} && {line}"
    return Job(
        root=str(root),
        targets=(config.command_target(line),),
        settings=shared.settings_from(arguments, config.load(root).settings),
        host=shared.host_from(arguments),
        reproduce=shlex.join(["kernelopt", "optimize", "--", *words]),
    )


def _command_root(here: Path, words: list[str]) -> Path:
    """The project that we are in, unless the script is elsewhere and imports nothing from it."""
    ours = _repository(here / "script.py") or here
    files = ((here / word.partition("::")[0]).resolve() for word in words)
    script = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    if script is None or script.is_relative_to(ours):
        return (script and _repository(script)) or ours
    imported = re.findall(r"^\s*(?:from|import)\s+(\w+)", script.read_text(errors="replace"), re.M)
    places = (f"{src}{name}{py}" for name in imported for src in ("", "src/") for py in ("", ".py"))
    return ours if any((ours / place).exists() for place in places) else project_root(script)


def _repository(file: Path) -> Path | None:
    for folder in file.parents:
        if (folder / ".git").exists() or config.exists(folder):
            return folder
    return None


def _resumed_job(directory: RunDirectory, arguments: argparse.Namespace) -> Job:
    job = directory.read_job()
    if arguments.root:
        job = replace(job, root=str(arguments.root.absolute()))
    host = shared.resumed_host(arguments, job.host)
    return replace(job, settings=shared.settings_from(arguments, job.settings), host=host)


def project_root(file: Path) -> Path:
    """The repository around the file, or else the folder that its package is imported from."""
    outside = (folder for folder in file.parents if not (folder / "__init__.py").is_file())
    return _repository(file) or next(outside)
