import compileall
import functools
import gc
import os
import subprocess
import sys

import pytest

from tests.support import seeds

STARTING_ENV = dict(os.environ)


@functools.cache
def has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    done = subprocess.run([sys.executable, "-c", probe], env=STARTING_ENV, capture_output=True)
    return done.returncode == 0


def pytest_configure(config):
    config.pluginmanager.register(seeds)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The other tests fill the cores, and idle OpenMP threads spin.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    elif sys.dont_write_bytecode:  # or each process that a test starts would compile these again
        for folder in ("src", "bot", "engine", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports allocate stays to the end, so the garbage collector need not visit it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every tool, so there a skip for anything but the GPU is a failure."""
    report = yield
    forbidden = os.environ.get("KERNELOPT_TEST_NO_SKIPS") and not item.get_closest_marker("gpu")
    if report.skipped and forbidden:
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip here: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="module")
def no_gpu():
    """For tests of the interpreter's path, which must mean the same on a machine with a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One compiler cache for the whole suite, away from the user's own."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        patch.setenv("KERNELOPT_MEMORY", "off")  # a test that wants one names a folder
        for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
            patch.delenv(name, raising=False)
        yield
