"""Each command of the command line is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from kernelopt import __version__
from kernelopt.cli import output
from kernelopt.engine.core.errors import BadInput, CouldNotRun, KerneloptError

COMMANDS = {
    "pr": "optimize the models that a change reaches, and make a follow-up branch",
    "optimize": "search for faster kernels for one model, or for all that a command runs",
    "answer": "take a paused run's agents as far as they can go without the GPU",
    "verify": "put anyone's kernel through the four gates",
    "check": "do the committed replacements still apply, pass and win? Refresh those that do not",
    "demo": "optimize a small example model",
    "bench": "run the search over a KernelBench checkout, and keep the results",
    "init": "set this repository up: try a command, and write the config and the workflows",
    "schema": "print the JSON Schema of the config file, for your editor",
    "doctor": "check this machine, and give the fix for what it lacks",
    "publish": "open or update the follow-up pull request from a finished run",
    "action": "handle one event in GitHub Actions",
    "serve": "receive GitHub's webhooks, and queue their jobs",
    "worker": "run the service's jobs on one GPU",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="kernelopt", description="Find faster GPU kernels, and ship only the verified ones."
    )
    parser.add_argument("--version", action="version", version=f"kernelopt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(verbose=False, configure_logging=output.configure_logging)
        # Only the chosen command pays for its imports.
        if words[:1] == [name]:
            module = importlib.import_module(f"kernelopt.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    if not words:
        parser.print_help(sys.stderr)
        return BadInput.exit_code
    # What follows `optimize --` or `init --` is a command of the user's, with flags of its own.
    end = words.index("--") if words[0] in ("optimize", "init") and "--" in words else len(words)
    args = parser.parse_args(words[:end], argparse.Namespace(command=words[end + 1 :]))
    args.configure_logging(verbose=args.verbose)
    # A cancelled job unwinds like Ctrl-C, so that workers and scratch folders are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # Errors may quote a secret, or a command to an Actions runner, so none is printed raw.
    try:
        return int(args.run(args))
    except (KerneloptError, OSError) as error:
        output.progress(f"kernelopt: {error}")
        return error.exit_code if isinstance(error, KerneloptError) else CouldNotRun.exit_code
    except KeyboardInterrupt:
        advice = "; --resume with the run directory goes on" if "resume" in args else ""
        output.progress(f"kernelopt: interrupted{advice}")
        return 130
    except Exception:  # noqa: BLE001 (Python would exit with 1, which is a verdict of ours)
        output.progress(traceback.format_exc())
        return CouldNotRun.exit_code
