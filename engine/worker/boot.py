"""The worker's entry: `python boot.py PACKAGE FOLDER ROLE`, under the user's interpreter.

kernelopt need not be installed there. It is loaded from its own folder without touching
`sys.path`, so that nothing from its environment can shadow the user's packages.
"""

import importlib.util
import os
import signal
import socket
import sys
from pathlib import Path


def connect(folder: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(folder / "socket"))
    return connection


def die_with_engine(folder: Path) -> None:
    """A separate process watches, since a hung kernel or compiler may hold the GIL."""
    lifeline = connect(folder)
    if os.fork() == 0:
        try:
            lifeline.recv(1)
        finally:
            os.killpg(0, signal.SIGKILL)
    lifeline.close()


def import_kernelopt(package: Path) -> None:
    spec = importlib.util.spec_from_file_location(
        "kernelopt", package / "__init__.py", submodule_search_locations=[str(package)]
    )
    assert spec and spec.loader
    sys.modules["kernelopt"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["kernelopt"])


def main(package: Path, folder: Path, role: str) -> None:
    sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).resolve().parent]
    del sys.argv[1:]
    sys.dont_write_bytecode = True  # the checkout is left as it was found
    die_with_engine(folder)
    channel = connect(folder)
    import_kernelopt(package)
    from kernelopt.engine.worker.server import serve

    serve(channel, folder, role)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
