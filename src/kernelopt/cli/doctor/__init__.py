"""`kernelopt doctor` finds what this machine lacks, and gives the fix for each."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from kernelopt.cli import flags, output
from kernelopt.cli.doctor import checks
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import Host


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, default=Path(), help="whose config to check")
    flags.add_host_flags(parser, sandbox="auto")
    add("--json", action="store_true", help="print the checks as one JSON object")


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in _examine(args.repo, flags.read_host(args)):
        findings.append(finding)
        if not args.json:
            fix = f"\n{'':<19}Fix: {finding.fix}" if finding.fix else ""
            output.say(f"{finding.status:<9}{finding.name:<10}{finding.detail}{fix}")
    if args.json:
        output.print_json(checks=findings)
    return CouldNotRun.exit_code if any(each.status == "failed" for each in findings) else 0


def _examine(folder: Path, host: Host) -> Iterator[checks.Finding]:
    yield from checks.check_repository(folder)
    yield from checks.check_worker(host)
    yield checks.check_github(os.environ)
    yield checks.check_llm(os.environ)
