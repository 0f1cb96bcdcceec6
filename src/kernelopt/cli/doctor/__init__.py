"""`kernelopt doctor`: what this machine lacks, and the fix for each."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path

from kernelopt.cli import shared
from kernelopt.cli.doctor import machine, services
from kernelopt.cli.doctor.finding import Finding
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import SCHEMA, Host


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, default=Path(), help="whose config to check")
    shared.add_host_flags(parser, sandbox="auto")
    add("--json", action="store_true", help="print the checks as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for finding in _examine(arguments.repo, shared.host_from(arguments)):
        findings.append(finding)
        if not arguments.json:
            fix = f"\n{'':<19}Fix: {finding.fix}" if finding.fix else ""
            shared.say(f"{finding.status:<9}{finding.name:<10}{finding.detail}{fix}")
    if arguments.json:
        print(json.dumps({"schema": SCHEMA, "checks": codec.encode(findings)}, indent=1))
    return CouldNotRun.exit_code if any(each.status == "failed" for each in findings) else 0


def _examine(folder: Path, host: Host) -> Iterator[Finding]:
    yield from machine.repository(folder)
    yield from machine.worker(host)
    yield services.github(os.environ)
    yield services.llm(os.environ)
