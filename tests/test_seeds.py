import os
import subprocess
import sys

import pytest
import torch

from kernelopt.engine.processes.pool import fresh_seed
from tests.support import seeds
from tests.support.cli import SOURCE


def draw():
    return fresh_seed(), torch.rand(()).item()


def test_a_test_draws_what_its_name_gives(request):
    first, second = draw(), draw()
    seeds.reseed(request.node.name)
    assert draw() == first != second


@pytest.fixture(scope="module")
def shared():
    return draw()


def test_a_shared_fixture_draws_the_same_for_any_test(shared):
    seeds.reseed("shared test_seeds.py")
    assert draw() == shared


def test_the_product_draws_other_seeds_in_every_run():
    code = "from kernelopt.engine.processes.pool import fresh_seed; print(fresh_seed())"
    env = os.environ | {"PYTHONPATH": str(SOURCE), seeds.VARIABLE: "0"}
    printed = {subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(2)}
    assert len(printed) == 2
