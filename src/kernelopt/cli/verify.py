"""`kernelopt verify REFERENCE CANDIDATE` puts a kernel through the gates, with no search."""

import argparse

from kernelopt.cli import flags, output, paths
from kernelopt.engine import verify
from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", help="defines Model, get_inputs and get_init_inputs")
    parser.add_argument("candidate", help="defines ModelNew")
    parser.add_argument("--train", action="store_true", help="training mode, with gradients")
    flags.add_gate_flags(parser)


def run(args: argparse.Namespace) -> int:
    reference, candidate = map(paths.resolve_python_file, (args.reference, args.candidate))
    settings, host = flags.read_settings(args, Settings()), flags.read_host(args)
    result = verify.run(
        verify.Submission(reference, candidate, args.train), settings, host, output.progress
    )
    if args.json:
        output.print_json(**codec.encode(result))
    else:
        output.say(_describe(result))
    return verify.EXIT_CODES[result.verdict]


def _describe(result: verify.Verification) -> str:
    lines: list[str] = [result.verdict]
    lines += [f"  {gate.name:<12} {gate.status:<13} {gate.reason}" for gate in result.gates]
    lines += [
        f"  {c.baseline_ms:.4g} ms -> {c.optimized_ms:.4g} ms on {c.case}" for c in result.cases
    ]
    if result.replaced_library_calls:
        lines.append(f"  library calls replaced: {', '.join(result.replaced_library_calls)}")
    return "\n".join(lines)
