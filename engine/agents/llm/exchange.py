"""The exchange directory holds every request as a file, with its reply beside it.

An endpoint's replies are kept there too, so a resumed run pays for none of them twice.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelopt.engine.agents.llm import chat
from kernelopt.engine.agents.llm.chat import Reply, Request
from kernelopt.engine.store.rundir import write_atomically

FOLDER = "exchange"
MAX_FILE_LENGTH = 1 << 20

Sender = Callable[[Sequence[Request]], Sequence[Reply]]


class Paused(Exception):
    def __init__(self, waiting: Sequence[Path]) -> None:
        requests = "1 request" if len(waiting) == 1 else f"{len(waiting)} requests"
        super().__init__(
            f"the agents wait for replies to {requests} in the run directory's {FOLDER}/ folder: "
            "add them, then go on with --resume"
        )
        self.waiting = tuple(waiting)


class Exchange:
    def __init__(self, folder: Path, send: Sender | None, *, pauses: bool) -> None:
        """With `pauses`, a request that `send` fails on stays open."""
        self._folder, self._send, self._pauses = folder, send, pauses
        self.failure: str | None = None

    def replies(self, requests: Sequence[Request]) -> list[Reply]:
        """Return each request's stored or new reply, or raise `Paused` if any is missing."""
        known = {r.name: reply for r in requests if (reply := self._read(r))}
        missing = [*{r.name: r for r in requests if r.name not in known}.values()]
        for request in missing:
            _write(self._file(request, "request"), request.body())
        if missing and self._send:
            for request, reply in zip(missing, self._send(missing), strict=True):
                is_final = not reply.error or reply.overflowed  # another try may mend the rest
                if is_final:
                    _write(self._file(request, "reply"), reply.body())
                else:
                    self.failure = reply.error
                if is_final or not self._pauses:
                    known[request.name] = reply
        if waiting := [self._file(r, "request") for r in missing if r.name not in known]:
            raise Paused(waiting)
        return [known[request.name] for request in requests]

    def _read(self, request: Request) -> Reply | None:
        if not (path := self._file(request, "reply")).exists():
            return None
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_LENGTH)
        return (chat.read(text) or Reply(chat.mask_key(text))) if text.strip() else None

    def _file(self, request: Request, part: str) -> Path:
        return self._folder / f"{request.name}.{part}.json"


def _write(path: Path, body: object) -> None:
    write_atomically(path, json.dumps(body, indent=1).encode() + b"\n")
