"""Connects to the job database, and tells which of the processes that share it are alive.

Each process holds a lock under its own number, which ends when the process does. DBOS has no such
notion: by itself, it hands a job on only when the very process that had it comes back.
"""

import contextlib
import fcntl
import secrets
import sqlite3
from pathlib import Path
from typing import Protocol

import psycopg

from kernelopt.engine.core.errors import BadInput, CouldNotRun

# Without these, Postgres keeps the locks of a host that lost power for two hours.
_KEEPALIVES = {"idle": 30, "interval": 10, "count": 3}


class Database(Protocol):
    url: str
    process: int  # this one's number
    may_drop_locks: bool  # of processes that still live

    def keep_alive(self) -> None:
        """Take this process's lock again if it was lost. Raise if the database is down."""

    def is_gone(self, process: int) -> bool: ...


def connect(url: str | None, folder: Path) -> Database:
    if not url:
        return _Sqlite(folder)
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgres", "postgresql"):
        raise BadInput("KERNELOPT_DATABASE_URL must start with postgresql://, or be unset")
    return _Postgres(f"postgresql://{rest}")


class _Sqlite:
    may_drop_locks = False

    def __init__(self, folder: Path) -> None:
        file = folder.absolute() / "jobs.sqlite"
        self.url = f"sqlite:///{file}"
        self.process = secrets.randbits(62)
        try:
            with contextlib.closing(sqlite3.connect(file, timeout=30)) as connection:
                # Otherwise each poll of a queue would hold up the storing of a delivery.
                connection.execute("PRAGMA journal_mode=WAL")
        except sqlite3.Error as error:
            raise CouldNotRun(f"cannot use {file}: {error}") from error
        # One byte of this empty file for each process.
        self._locks = (folder / "processes.lock").open("ab")
        self.keep_alive()

    def keep_alive(self) -> None:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, self.process)

    def is_gone(self, process: int) -> bool:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, process)
        except (BlockingIOError, PermissionError):
            return False
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, process)
        return True


class _Postgres:
    may_drop_locks = True  # when it restarts

    def __init__(self, url: str) -> None:
        self.url = url
        self.process = secrets.randbits(62)
        self._connection: psycopg.Connection | None = None
        self.keep_alive()

    def keep_alive(self) -> None:
        self._query("SELECT true")

    def is_gone(self, process: int) -> bool:
        return self._query("SELECT pg_try_advisory_xact_lock(%s)", process)

    def _query(self, query: str, *values: int) -> bool:
        try:
            if self._connection is None or self._connection.closed:
                self._connection = self._connect()
            return self._connection.execute(query, values).fetchone() == (True,)
        except psycopg.ProgrammingError:  # its message would quote the password
            raise BadInput("KERNELOPT_DATABASE_URL is not a valid Postgres URL") from None
        except psycopg.OperationalError as error:
            raise CouldNotRun(f"cannot reach Postgres: {' '.join(str(error).split())}") from None

    def _connect(self) -> psycopg.Connection:
        connection = psycopg.connect(
            self.url, autocommit=True, connect_timeout=10, tcp_user_timeout=30_000
        )
        for name, value in _KEEPALIVES.items():
            connection.execute(f"SET tcp_keepalives_{name} = {value}")
        connection.execute("SELECT pg_advisory_lock(%s)", [self.process])
        return connection
