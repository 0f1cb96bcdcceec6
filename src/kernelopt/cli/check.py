"""`kernelopt check`: do the committed replacements and edits still apply, pass and win?"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelopt.cli import shared
from kernelopt.cli.files import say_how_to_apply
from kernelopt.engine import check, config, optimize, refresh, report
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, help="default: the one you are in")
    add("--refresh", action="store_true", help="make a patch that renews or removes what is stale")
    add("--out", metavar="DIR", type=Path, help="the refresh's run directory")
    shared.add_gate_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.out and not arguments.refresh:
        raise BadInput("--out is for --refresh")
    root = _root(arguments.repo)
    configured, host = config.load(root), shared.host_from(arguments)
    configured = replace(configured, settings=shared.settings_from(arguments, configured.settings))
    checkup = check.run(root, configured, host, shared.progress)
    fields: dict[str, Any] = codec.encode(checkup)
    lines = [_line(checked) for checked in checkup.targets] or [
        f"{root} has no replacements or edits"
    ]
    stale = [checked for checked in checkup.targets if checked.stale]
    if stale and arguments.refresh:
        directory = shared.new_run_directory(arguments)
        shared.announce(directory)
        job = refresh.job(root, configured, host, checkup, stale)
        result = optimize.run(job, directory, shared.progress)
        say_how_to_apply(job, result, directory)
        fields["refresh"] = {**codec.encode(result), "run_directory": str(directory.path)}
        lines += ["", report.render_terminal(result), "", f"Report: {directory.report}"]
    elif stale:
        lines += ["", f"To renew or remove what is stale: {refresh.COMMAND}"]
    elif arguments.refresh:
        lines += ["", "This machine has nothing to refresh, so there is no patch."]
    if arguments.json:
        print(json.dumps(fields, indent=1))
    else:
        shared.say("\n".join(lines))
    return checkup.exit_code


def _root(given: Path | None) -> Path:
    here = Path.cwd()
    enclosing = next((p for p in (here, *here.parents) if (p / ".git").exists()), here)
    if not (root := (given or enclosing).resolve()).is_dir():
        raise BadInput(f"{given} is not a folder")
    return root


def _line(checked: check.Checked) -> str:
    line = f"{checked.name}: {checked.status}: {checked.reason}"
    if checked.status == "stale" and checked.is_for_another_card:
        return f"{line}. It can be refreshed only on {' or '.join(checked.gpus)}."
    return line
