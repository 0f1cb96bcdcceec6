"""`kernelopt demo` optimizes a model that comes with the package."""

import argparse
from pathlib import Path

import kernelopt
from kernelopt.cli import flags, output, paths
from kernelopt.engine import optimize
from kernelopt.engine.core.types import Job, Settings, Target

EXAMPLES = Path(kernelopt.__file__).with_name("examples")
MODEL = "downsample.py"


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_search_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings, host = flags.read_settings(args, Settings()), flags.read_host(args)
    job = Job(str(EXAMPLES), (Target(MODEL, MODEL),), settings, host, reproduce="kernelopt demo")
    directory = paths.create_run_directory(args)
    return output.finish(optimize.run(job, directory, output.progress), directory, args)
