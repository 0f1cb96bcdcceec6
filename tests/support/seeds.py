"""Makes the tests' random draws the same in every run, the gates' seeds included.

This is a pytest plugin. As a program, it is kernelopt's command line with such seeds.
KERNELOPT_TEST_SEED chooses other draws.
"""

import os
import random
import runpy
import sys
from types import SimpleNamespace

from kernelopt.engine.processes import pool

VARIABLE = "KERNELOPT_TEST_SEED"
SEED = os.environ.get(VARIABLE, "0")


def reseed(name):
    """Start from a name, so that a draw does not depend on which tests ran before it."""
    chance = random.Random(f"{SEED} {name}")
    seed = chance.getrandbits(32)
    pool.secrets = SimpleNamespace(randbits=chance.getrandbits)
    random.seed(seed)
    if torch := sys.modules.get("torch"):  # most of the bot's tests need not wait for its import
        torch.default_generator.manual_seed(seed)


def pytest_report_header():
    return f"{VARIABLE}={SEED}"


def pytest_fixture_setup(fixturedef, request):
    reseed(f"{fixturedef.argname} {request.node.name}")


def pytest_runtest_call(item):
    reseed(item.name)


if __name__ == "__main__":
    reseed("command")
    runpy.run_module("kernelopt", run_name="__main__")
