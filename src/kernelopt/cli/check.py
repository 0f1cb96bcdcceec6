"""`kernelopt check` tells whether committed replacements and edits still apply, pass and win."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelopt.cli import flags, output, paths
from kernelopt.engine import check, config, optimize, refresh, report
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, help="default: the one you are in")
    add("--refresh", action="store_true", help="make a patch that renews or removes what is stale")
    add("--out", metavar="DIR", type=Path, help="the refresh's run directory")
    flags.add_gate_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.out and not args.refresh:
        raise BadInput("--out is for --refresh")
    root = _find_root(args.repo)
    configured, host = config.load(root), flags.read_host(args, root)
    configured = replace(configured, settings=flags.read_settings(args, configured.settings))
    checkup = check.run(root, configured, host, output.progress)
    fields: dict[str, Any] = codec.encode(checkup)
    lines = [*map(_describe, checkup.targets)] or [f"{root} has no replacements or edits"]
    stale = [checked for checked in checkup.targets if checked.stale]
    if stale and args.refresh:
        directory = paths.create_run_directory(args)
        output.announce(directory)
        job = refresh.job(root, configured, host, checkup, stale)
        result = optimize.run(job, directory, output.progress)
        output.say_how_to_apply(job, result, directory)
        fields["refresh"] = {**codec.encode(result), "run_directory": str(directory.path)}
        lines += ["", report.render_terminal(result), "", f"Report: {directory.report}"]
    elif stale:
        lines += ["", f"To renew or remove what is stale: {refresh.COMMAND}"]
    elif args.refresh:
        lines += ["", "This machine has nothing to refresh, so there is no patch."]
    if args.json:
        output.print_json(**fields)
    else:
        output.say("\n".join(lines))
    return checkup.exit_code


def _find_root(given: Path | None) -> Path:
    here = Path.cwd()
    enclosing = next((p for p in (here, *here.parents) if (p / ".git").exists()), here)
    if not (root := (given or enclosing).resolve()).is_dir():
        raise BadInput(f"{given} is not a folder")
    return root


def _describe(checked: check.Checked) -> str:
    line = f"{checked.name}: {checked.status}: {checked.reason}"
    if checked.status == "stale" and checked.is_for_another_card:
        return f"{line}. It can be refreshed only on {' or '.join(checked.gpus)}."
    return line
