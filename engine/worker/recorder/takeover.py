"""Stops a command at its model's call, and makes that process the worker.

The command never gets control back. So whatever it has set, patched or built is still in place.
"""

import copy
import functools
import os
import socket
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelopt.engine.worker import compat, server
from kernelopt.engine.worker.model import live, workload
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.recorder import lock
from kernelopt.engine.worker.recorder.models import ModelCall
from kernelopt.engine.worker.recording import relay
from kernelopt.engine.worker.recording.models import Order
from kernelopt.engine.worker.system import device


class Takeover:
    """A takeover keeps the calls that the recording chose as cases, and serves from the last."""

    def __init__(
        self, root: Path, folder: Path, order: Order, stop_watching: Callable[[], None]
    ) -> None:
        assert order.model
        self._root, self._folder, self._tree, self._model = root, folder, order.tree, order.model
        self._stop_watching = stop_watching
        self._cases: list[Case] = []
        self._seen_shapes: Any = None

    def handle(self, call: ModelCall) -> Any:
        wanted, cases = self._model.target, self._model.cases
        is_alike = bool(call.target.compile_hint) == bool(wanted.compile_hint)
        if call.target.name != wanted.name or call.number not in cases or not is_alike:
            return call.run()
        if not self._cases:  # these decide which sizes Dynamo makes dynamic
            self._seen_shapes = copy.deepcopy(compat.get_seen_shapes())
        self._cases.append(Case(call.arguments.args, call.arguments.kwargs).snapshot())
        if call.number < cases[-1]:
            return call.run()
        if not lock.is_first_rank():
            threading.Event().wait()  # going on would wait in a collective, until that times out
        try:
            self._serve(call)
        except BaseException:  # noqa: BLE001
            # The script's own handlers might save a checkpoint of the weights that were drawn.
            traceback.print_exc()
        finally:
            os._exit(1)  # with 0, the shell would go on to what follows `&&`

    def _serve(self, call: ModelCall) -> None:
        self._stop_watching()
        lock.close()  # from now on, each request acquires it
        stopped = live.StoppedCall(
            recorded=self._model,
            model=call.model,
            keywords=call.keywords,
            cases=self._cases,
            has_grad=call.arguments.has_grad,
            seen_shapes=self._seen_shapes,
        )
        load = functools.cache(functools.partial(live.load, self._root, stopped))
        workload.STOPPED_COMMANDS[Path(self._tree), call.target.name] = load
        _leave_autocast()  # inference mode stays on, since only there can its tensors be written to
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(str(self._folder / relay.SOCKET))
            server.serve(channel, self._folder, "command")


def _leave_autocast() -> None:
    """Leave every autocast block, since it would round the worker's own arithmetic too."""
    torch.set_autocast_enabled(device.current().type, False)
    for _ in range(torch.autocast_increment_nesting()):  # casts are cached until the last one ends
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
