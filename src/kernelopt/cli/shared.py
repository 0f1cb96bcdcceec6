"""Flags and output that the commands which run a search have in common."""

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelopt.engine import report
from kernelopt.engine.config.values import parse_duration, parse_speedup
from kernelopt.engine.core import codec, gpus
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.redaction import redact_values
from kernelopt.engine.core.types import Host, Result, Settings
from kernelopt.engine.processes.workspace import default_cache
from kernelopt.engine.store.rundir import RunDirectory


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, help="run directory (default: a new one in your cache)")
    add("--library-calls", choices=("keep", "compete"), help="whether cuBLAS and cuDNN calls stay")
    add("--llm", metavar="MODEL", help="a model at OPENAI_BASE_URL that proposes kernels")
    add(
        "--exchange",
        action=argparse.BooleanOptionalAction,
        help="write the model's requests as files and pause, in place of calling an endpoint",
    )
    add_gate_flags(parser)


def add_gate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", metavar="TIME", help="how long it may take, such as 90s or 10m")
    add(
        "--min-speedup",
        metavar="RATIO",
        help="the least gain worth a change, such as 1.03, 3%% or 2x",
    )
    add_host_flags(parser)
    add("--json", action="store_true", help="print the result as one JSON object")


def add_host_flags(parser: argparse.ArgumentParser, sandbox: str = "none") -> None:
    add = parser.add_argument
    add("--python", metavar="PATH", help="the interpreter with your model's packages")
    add(
        "--sandbox",
        choices=("auto", "bubblewrap", "docker", "landlock", "none"),
        help=f"what confines the model's code (default: {sandbox}, or docker with --image)",
    )
    add("--image", help="a Docker image with your model's packages")
    parser.set_defaults(default_sandbox=sandbox)
    add_verbose_flag(parser)


def add_verbose_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verbose", action="store_true", help="log what is tried, skipped and refused, on stderr"
    )


def settings_from(arguments: argparse.Namespace, base: Settings) -> Settings:
    """Flags win over the config file."""
    changes: dict[str, Any] = {}
    for flag, field, parse in (
        ("budget", "budget_s", parse_duration),
        ("min_speedup", "min_speedup", parse_speedup),
        ("library_calls", "library_calls", str),
        ("llm", "llm", str),
    ):
        if (text := getattr(arguments, flag, None)) is not None:
            try:
                changes[field] = parse(text)
            except BadInput as error:
                raise BadInput(f"--{flag.replace('_', '-')}: {error}") from None
    if (exchange := getattr(arguments, "exchange", None)) is not None:
        if exchange and not changes.get("llm", base.llm):
            raise BadInput("--exchange needs a model: give --llm MODEL")
        changes["agents"] = replace(base.agents, exchange=exchange)
    return replace(base, **changes)


def host_from(arguments: argparse.Namespace) -> Host:
    if arguments.image:
        return Host(arguments.python, sandbox=arguments.sandbox or "docker", image=arguments.image)
    python = _interpreter(arguments.python) if arguments.python else None
    return Host(python, sandbox=arguments.sandbox or arguments.default_sandbox)


def resumed_host(arguments: argparse.Namespace, earlier: Host) -> Host:
    """A run stays in its sandbox unless another is named."""
    if arguments.sandbox or arguments.image:
        return host_from(arguments)
    if not arguments.python:
        return earlier
    python = arguments.python if earlier.image else _interpreter(arguments.python)
    return replace(earlier, python=python)


def new_run_directory(arguments: argparse.Namespace) -> RunDirectory:
    if arguments.out is None:
        runs = default_cache().with_name("runs")
        runs.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs)
        return RunDirectory(Path(folder).absolute())
    out = Path(arguments.out).expanduser().absolute()
    try:
        out.mkdir(parents=True, exist_ok=True)
        occupied = any(out.iterdir())
    except OSError as error:
        raise BadInput(f"cannot use {out} as a folder for --out: {error.strerror}") from None
    if occupied:
        raise BadInput(f"{out} is not empty: give --out a new folder")
    return RunDirectory(out)


def resumed_run_directory(arguments: argparse.Namespace) -> RunDirectory:
    if arguments.out:
        raise BadInput("--resume goes on in the run's own directory, so --out has no place")
    return started_run_directory(arguments.resume)


def started_run_directory(path: Path) -> RunDirectory:
    directory = RunDirectory(path.absolute())
    if not directory.started:
        raise BadInput(f"{directory.path} is not a run directory: it has no job.json")
    return directory


def announce(directory: RunDirectory) -> None:
    progress(f"run directory: {directory.path}")
    if not gpus.is_expected():
        progress("there is no GPU: gates 1 to 3 run in Triton's interpreter, and no patch is made")


def say(text: str) -> None:
    """On stdout, which unlike stderr raises at a character that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(report.sanitize(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(text: str) -> None:
    print(report.sanitize(text), file=sys.stderr, flush=True)


def finish(
    result: Result,
    directory: RunDirectory,
    arguments: argparse.Namespace,
    extra: Mapping[str, Any] | None = None,
) -> int:
    """Prints the result, with the `extra` fields in its JSON form, and gives the exit code."""
    if arguments.json:
        fields = {**codec.encode(result), "run_directory": str(directory.path), **(extra or {})}
        print(json.dumps(redact_values(fields), indent=1))
    else:
        say(f"{report.render_terminal(result)}\n\nReport: {directory.report}")
    for target in result.targets:
        if target.outcome == "failed":
            progress(f"kernelopt: {target.name}: {target.reason}")
    if result.exit_code == CouldNotRun.exit_code and "resume" in arguments:
        progress(f"to go on: --resume {shlex.quote(str(directory.path))}")
    return result.exit_code


def _interpreter(name: str) -> str:
    # Not resolved: a virtual environment's python is a link, and works only by its own path.
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111 (Path would drop a leading ./)
    if found is None:
        raise BadInput(f"--python: {name} is not a program that can be run, here or on PATH")
    return str(Path(found).absolute())
