"""A real Postgres server."""

import contextlib
import signal
import subprocess
from pathlib import Path

from tests.support.servers import (
    free_port,
    installed,
    running,
    server_folder,
    unprivileged,
    wait_for,
)


class Postgres:
    def __init__(self, folder):
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = (debians[-1] if debians else installed("postgres/bin/initdb")).parent
        self._folder = folder
        self._port = str(free_port())
        self._options = {"cwd": folder, **unprivileged()}
        self._server = contextlib.ExitStack()
        self.url = f"postgresql://kernelopt@127.0.0.1:{self._port}/postgres"
        words = ["--username=kernelopt", "--auth=trust", "--encoding=UTF8", "--no-locale", "-N"]
        subprocess.check_output([self._programs / "initdb", *words, "data"], **self._options)

    def up(self):
        address = ["-h", "127.0.0.1", "-p", self._port]
        command = [self._programs / "postgres", "-D", "data", "-k", "", *address]
        self._server.enter_context(
            running(command, self._folder / "log", stop=signal.SIGQUIT, **self._options)
        )
        ready = [self._programs / "pg_isready", "--quiet", "--username=kernelopt", *address]
        wait_for(lambda: subprocess.call(ready) == 0, "Postgres to start")

    def down(self):
        self._server.close()


@contextlib.contextmanager
def start():
    with server_folder("postgres") as folder:
        server = Postgres(folder)
        try:
            server.up()
            yield server
        finally:
            server.down()
