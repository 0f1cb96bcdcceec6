"""Starts a worker: the engine runs `python boot.py PACKAGE FOLDER CACHE ROLE`.

kernelopt need not be installed there. It is loaded from its own folder without touching
`sys.path`, so that nothing from its environment can shadow the user's packages.
"""

import gc
import importlib.util
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

REQUIRED = ("torch", "triton", "numpy")
LARGE_PACKAGES = ("torch", "sympy", "triton")
SPARE_CORES = 8  # with these, compiling all their bytecode is quicker than importing without it


def connect(folder: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(folder / "socket"))
    return connection


def die_with_engine(folder: Path) -> None:
    """Fork a watchdog that kills the worker. A thread would not do: a hang may hold the GIL."""
    lifeline = connect(folder)
    if os.fork() == 0:
        try:
            lifeline.recv(1)
        finally:
            os.killpg(0, signal.SIGKILL)
    lifeline.close()


def keep_bytecode(cache: Path, *, fill: bool) -> None:
    """Cache torch's bytecode if the image ships none, which costs every process ten seconds."""
    specs = [spec for name in LARGE_PACKAGES if (spec := importlib.util.find_spec(name))]
    if Path(specs[0].cached or "").exists():
        return
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(cache / "bytecode")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    origins = [spec.origin or "" for spec in specs]
    is_empty = not Path(importlib.util.cache_from_source(origins[0])).exists()
    if fill and is_empty and len(os.sched_getaffinity(0)) >= SPARE_CORES:
        folders = [str(Path(origin).parent) for origin in origins]
        command = [sys.executable, "-m", "compileall", "-qq", "-j0", "-x/test", *folders]
        subprocess.Popen(command, cwd=cache)  # away from modules that would shadow compileall


def import_kernelopt(package: Path) -> None:
    spec = importlib.util.spec_from_file_location(
        "kernelopt", package / "__init__.py", submodule_search_locations=[str(package)]
    )
    assert spec and spec.loader
    sys.modules["kernelopt"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["kernelopt"])


def main(package: Path, folder: Path, cache: Path, role: str) -> None:
    sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).resolve().parent]
    del sys.argv[1:]
    if missing := [name for name in REQUIRED if not importlib.util.find_spec(name)]:
        print(f"{sys.executable} has no {' or '.join(missing)}: install it, or use another Python")
        sys.exit(2)
    die_with_engine(folder)
    channel = connect(folder)
    keep_bytecode(cache, fill=role == "run")
    gc.disable()  # until the imports are done: collecting takes a quarter of their time
    import_kernelopt(package)
    from kernelopt.engine.worker.system import cores, logs

    logs.configure()
    if "KERNELOPT_SHARES_GPU" in os.environ:
        cores.move_threads(to_reserved=False)  # importing torch would disturb a timing, too
    from kernelopt.engine.worker.server import serve

    serve(channel, folder, role)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
