"""This module defines the flags that commands share, and turns them into settings."""

import argparse
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelopt.engine.config.values import parse_duration, parse_speedup
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import DataFolder, Host, Settings
from kernelopt.engine.processes.sandbox import data


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, help="run directory (default: a new one in your cache)")
    add("--library-calls", choices=("keep", "compete"), help="whether cuBLAS and cuDNN calls stay")
    add("--llm", metavar="MODEL", help="a model at OPENAI_BASE_URL that proposes kernels")
    pause = "write the LLM's requests as files and pause, in place of calling an endpoint"
    add("--exchange", action=argparse.BooleanOptionalAction, help=pause)
    add_gate_flags(parser)


def add_gate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", metavar="TIME", help="how long it may take, such as 90s or 10m")
    add("--min-speedup", metavar="RATIO", help="the smallest gain to ship, such as 1.03, 3%% or 2x")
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
    add(
        "--data",
        metavar="[PLACE=]DIR",
        action="append",
        default=[],
        help="a folder that the model's code may read, also at PLACE in the checkout; repeatable",
    )
    parser.set_defaults(default_sandbox=sandbox)
    add_verbose_flag(parser)


def add_verbose_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="log what is tried, and what fails")


def read_settings(args: argparse.Namespace, base: Settings) -> Settings:
    """Return `base` with the settings that flags override."""
    changes: dict[str, Any] = {}
    for flag, field, parse in (
        ("budget", "budget_s", parse_duration),
        ("min_speedup", "min_speedup", parse_speedup),
        ("library_calls", "library_calls", str),
        ("llm", "llm", str),
        ("schedule", "schedule", str),
    ):
        if (text := getattr(args, flag, None)) is not None:
            try:
                changes[field] = parse(text)
            except BadInput as error:
                raise BadInput(f"--{flag.replace('_', '-')}: {error}") from None
    if (exchange := getattr(args, "exchange", None)) is not None:
        if exchange and not changes.get("llm", base.llm):
            raise BadInput("--exchange needs a model: give --llm MODEL")
        changes["agents"] = replace(base.agents, exchange=exchange)
    return replace(base, **changes)


def list_search_flags(args: argparse.Namespace) -> list[str]:
    """Return the flags that were given and that a command needs to repeat the search."""
    names = ("budget", "min-speedup", "library-calls", "llm", "schedule")
    given = ((name, getattr(args, name.replace("-", "_"), None)) for name in names)
    return [word for name, value in given if value for word in (f"--{name}", value)]


def read_host(args: argparse.Namespace, project: Path | None = None) -> Host:
    """Return the host that the flags describe. A data folder in `project` keeps its place there."""
    shown = read_data(args, project)
    if args.image:
        return Host(args.python, sandbox=args.sandbox or "docker", image=args.image, data=shown)
    python = _find_interpreter(args.python) if args.python else None
    return Host(python, sandbox=args.sandbox or args.default_sandbox, data=shown)


def read_data(args: argparse.Namespace, project: Path | None) -> tuple[DataFolder, ...]:
    return tuple(data.parse(text, project) for text in args.data)


def read_resumed_host(args: argparse.Namespace, earlier: Host, project: Path) -> Host:
    """Return a resumed run's host. It keeps its sandbox and its data unless flags name others."""
    shown = read_data(args, project) or earlier.data
    if args.sandbox or args.image:
        return replace(read_host(args), data=shown)
    if not args.python:
        return replace(earlier, data=shown)
    python = args.python if earlier.image else _find_interpreter(args.python)
    return replace(earlier, python=python, data=shown)


def _find_interpreter(name: str) -> str:
    # Not resolved: a virtual environment's python is a link, and works only by its own path.
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111 (Path would drop a leading ./)
    if found is None:
        raise BadInput(f"--python: {name} is not a program that can be run, here or on PATH")
    return str(Path(found).absolute())
