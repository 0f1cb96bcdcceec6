"""`kernelopt verify REFERENCE CANDIDATE`: the gates alone."""

import argparse
import json

from kernelopt.cli import shared
from kernelopt.cli.files import python_file
from kernelopt.engine import report, verify
from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", help="defines Model, get_inputs and get_init_inputs")
    parser.add_argument("candidate", help="defines ModelNew")
    parser.add_argument("--train", action="store_true", help="training mode, with gradients")
    shared.add_gate_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    files = python_file(arguments.reference), python_file(arguments.candidate)
    settings, host = shared.settings_from(arguments, Settings()), shared.host_from(arguments)
    result = verify.run(verify.Submission(*files, arguments.train), settings, host, shared.progress)
    print(json.dumps(codec.encode(result), indent=1) if arguments.json else _text(result))
    return verify.EXIT_CODES[result.verdict]


def _text(result: verify.Verification) -> str:
    lines: list[str] = [result.verdict]
    lines += [f"  {gate.name:<12} {gate.status:<13} {gate.reason}" for gate in result.gates]
    lines += [
        f"  {c.baseline_ms:.4g} ms -> {c.optimized_ms:.4g} ms on {c.case}" for c in result.cases
    ]
    if result.replaced_library_calls:
        lines.append(f"  library calls replaced: {', '.join(result.replaced_library_calls)}")
    return "\n".join(map(report.sanitize, lines))
