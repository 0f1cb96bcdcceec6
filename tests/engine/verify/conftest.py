import os
import shutil

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.pool import open_pool
from kernelopt.engine.processes.workspace import open_workspace
from tests.engine.verify.bench import KERNELS, Bench


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(KERNELS, tmp_path_factory.mktemp("faults") / "kernels")


@pytest.fixture(scope="module")
def bench(folder):
    """One pool for a whole file, since starting it takes longer than most verifications."""
    clock, host = Clock(3600, lambda text: None), Host(os.environ.get("KERNELOPT_TEST_PYTHON"))
    with open_workspace(folder, host, clock) as workspace, open_pool(workspace) as pool:
        yield Bench(folder, pool, clock)
