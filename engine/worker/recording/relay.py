"""Hands a worker's job to a command's own process, which has been stopped at its model's call."""

import os
import select
import socket
import tempfile
from pathlib import Path
from typing import NoReturn

from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.errors import UserCodeError
from kernelopt.engine.worker.recording import command
from kernelopt.engine.worker.recording.models import Order
from kernelopt.engine.worker.recording.process import CommandProcess

SOCKET = "s"  # short, since a socket's path has a limit


class Relay:
    """A relay runs the command again, and passes the engine's requests on to it."""

    def __init__(self, root: Path, target: Target, scratch: Path) -> None:
        [line, *_], folder = target.commands, Path(tempfile.mkdtemp(prefix="", dir=scratch))
        order = Order("serve", line, command.find_model(root, target), str(root))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / SOCKET))
            listener.listen()
            self._process = CommandProcess(root, order, folder)
            self._process.wait_until(lambda: select.select([listener], [], [], 0)[0])
            if self._process.has_ended:
                raise UserCodeError(
                    self._process.describe_failure()
                    or f"`{line}` did not call {target.name} again as it did in its first run"
                )
            self._connection = listener.accept()[0]

    def serve(self, engine: socket.socket, request: bytes) -> NoReturn:
        """Send `request`, and then copy bytes both ways until either side ends."""
        peers = {engine: self._connection, self._connection: engine}
        self._connection.sendall(request)
        while True:
            source = select.select([*peers], [], [])[0][0]
            if not (received := source.recv(1 << 20)):
                break
            peers[source].sendall(received)
        print(self._process.read_last_words(), flush=True)  # the engine reports this line
        os._exit(1)
