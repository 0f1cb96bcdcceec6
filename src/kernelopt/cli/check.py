"""`kernelopt check`: do the committed replacements still apply, pass and win?"""

import argparse
import json
from pathlib import Path

from kernelopt.cli import shared
from kernelopt.engine import check, codec, config, report
from kernelopt.engine.errors import BadInput


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repo", metavar="DIR", type=Path, help="default: the one you are in")
    shared.add_gate_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    here = Path.cwd()
    enclosing = next((p for p in (here, *here.parents) if (p / ".git").exists()), here)
    root = (arguments.repo or enclosing).resolve()
    if not root.is_dir():
        raise BadInput(f"{arguments.repo} is not a folder")
    settings = shared.settings_from(arguments, config.load(root).settings)
    checkup = check.run(root, settings, shared.host_from(arguments), shared.progress)
    if arguments.json:
        print(json.dumps(codec.encode(checkup), indent=1))
    else:
        lines = [f"{target.name}: {target.status}: {target.reason}" for target in checkup.targets]
        print("\n".join(map(report.printable, lines)) or f"{root} has no replacements")
    return checkup.exit_code
