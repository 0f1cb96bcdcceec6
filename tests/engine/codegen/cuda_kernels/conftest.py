import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def wrappers(tmp_path_factory, pytestconfig):
    """A folder with each case's wrapper, as the installed torch writes it for an H100."""
    folder = tmp_path_factory.mktemp("wrappers")
    command = [sys.executable, "-m", "tests.engine.codegen.cuda_kernels.codegen", folder]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    return folder
