"""`kernelopt demo`: the whole job on a model that comes with the package."""

import argparse
from pathlib import Path

import kernelopt
from kernelopt.cli import shared
from kernelopt.engine import optimize
from kernelopt.engine.core.types import Job, Settings, Target

EXAMPLES = Path(kernelopt.__file__).with_name("examples")
MODEL = "downsample.py"


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_search_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    job = Job(
        root=str(EXAMPLES),
        targets=(Target(MODEL, MODEL),),
        settings=shared.settings_from(arguments, Settings()),
        host=shared.host_from(arguments),
        reproduce="kernelopt demo",
    )
    directory = shared.new_run_directory(arguments)
    return shared.finish(optimize.run(job, directory, shared.progress), directory, arguments)
