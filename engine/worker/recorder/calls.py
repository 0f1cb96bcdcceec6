"""Records each distinct call of a function that launches a hand-written kernel."""

import atexit
import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from kernelopt.engine.core import codec
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.core.recording import TOY_BYTES, Call, Launch
from kernelopt.engine.worker.handwritten import adapter, switch
from kernelopt.engine.worker.handwritten.adapter import Entry
from kernelopt.engine.worker.recorder import lock
from kernelopt.engine.worker.recorder.models import ModelWatcher
from kernelopt.engine.worker.recorder.survey import Survey
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.arguments import Arguments, sample_outputs
from kernelopt.engine.worker.system import device, frames

MAX_CALLS = 16  # distinct ones of each function, at realistic sizes and at toy sizes
MAX_LAUNCHES = 32  # distinct ones in a call


@dataclass
class _OpenCall:
    """This is a call that has not returned yet."""

    path: str
    function: str
    arguments: Arguments | None  # None: they were not seen
    is_decided: bool = False
    call: Call | None = None  # None once decided: it is not worth keeping
    launches: list[Launch] = field(default_factory=list)


class Recorder:
    """The recorder sees calls through Python's profile hook, and launches through the adapters."""

    def __init__(self, root: Path, folder: Path, command: str) -> None:
        self._root, self._folder = root, folder
        self._watches = contextlib.ExitStack()  # for as long as the process lives
        self._kinds: set[str] = set()
        self._is_launcher: dict[CodeType, bool] = {}
        self._open: dict[FrameType, _OpenCall] = {}
        self._seen: set[str] = set()
        self._counts: Counter[object] = Counter()
        self._files: set[str] = set()
        self._survey = Survey(folder)
        self._models = ModelWatcher(root, command, self._survey.handle, watches_eager=True)
        # Autograd's own threads would have no profile function.
        torch.autograd.set_multithreading_enabled(False)
        threading.setprofile(self._profile)
        sys.setprofile(self._profile)
        atexit.register(sys.setprofile, None)  # this module is torn down before the last call

    def note_import(self, importer: str) -> None:
        if importer not in self._files and (path := self.locate(importer)):
            store.write_json(self._folder / f"{codec.digest(path)}.file", path)
        self._files.add(importer)
        for kind in adapter.KINDS:
            if kind in sys.modules and kind not in self._kinds:
                self._kinds.add(kind)
                store.note_kind(kind)
                self._watches.enter_context(adapter.load(kind).watch(self))

    def locate(self, file: str) -> str | None:
        return frames.locate(self._root, file)

    def note_arguments(self, arguments: object) -> None:
        pass

    def _profile(self, frame: FrameType, event: str, result: object) -> None:
        """Save a launcher's arguments on entry, since it may rebind them before it launches."""
        if event == "call":
            code = frame.f_code
            if (is_launcher := self._is_launcher.get(code)) is None:
                found = self.locate(code.co_filename) and frames.find_launcher(code)
                is_launcher = self._is_launcher[code] = bool(found)
                if is_launcher:  # an edit may be stale, and is no baseline for errors anyway
                    switch.disable([frame.f_globals])
            if is_launcher:
                self._open[frame] = self._enter(frame, Arguments.from_frame(frame))
        elif event == "return" and frame in self._open:
            self._close(self._open.pop(frame), result)

    def _enter(self, frame: FrameType, arguments: Arguments | None) -> _OpenCall:
        code = frame.f_code
        name, _ = frames.find_launcher(code) or (code.co_name, None)
        return _OpenCall(self.locate(code.co_filename) or "", name, arguments)

    def launch(self, caller: FrameType | Entry, run: Callable[[], tuple[Launch, Any]]) -> Any:
        if isinstance(caller, Entry):
            arguments = Arguments.capture(caller.args, caller.kwargs)
            entered = _OpenCall(self.locate(str(caller.file)) or "", caller.function, arguments)
        else:
            entered = self._open.get(caller) or self._enter(caller, None)
        with frames.pause_profiling():
            if not entered.is_decided:
                lock.acquire()
                entered.is_decided, entered.call = True, self._begin(entered)
            launch, result = run()
            if launch not in entered.launches and len(entered.launches) < MAX_LAUNCHES:
                entered.launches.append(launch)
            if isinstance(caller, Entry) or caller not in self._open:
                self._close(entered, result)
        return result

    def _begin(self, entered: _OpenCall) -> Call | None:
        """Save the call just before its first launch, which may overwrite the arguments."""
        owner = (entered.path, entered.function)
        try:
            snapshot = self._snapshot(entered)
        except store.Unrecordable as error:
            placeholder = Call(codec.digest([owner, str(error)]), *owner, "", 0, ())
            return self._keep_if_new(placeholder, error)
        words = str(entered.arguments)
        call = self._keep_if_new(Call(snapshot.digest(*owner), *owner, words, snapshot.nbytes, ()))
        if call and not _is_toy(call):
            try:
                snapshot.save(call.id)
            except store.Unrecordable as error:
                return replace(call, obstacle=f"{entered.function}: {error}")
        return call

    def _snapshot(self, entered: _OpenCall) -> store.Snapshot:
        if self._models.is_in_compiled_call:
            raise store.Unrecordable("it runs under torch.compile, where an edit would not apply")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise store.Unrecordable("it ran while a CUDA graph was being captured")
        if entered.arguments is None or not entered.path:
            raise store.Unrecordable(
                "launch the kernel from a top-level function or a method of the repository, "
                "which takes the tensors as arguments"
            )
        snapshot = store.Snapshot(entered.arguments)
        if not snapshot.views:
            raise store.Unrecordable("it takes no tensor, so its inputs cannot be varied")
        return snapshot

    def _keep_if_new(self, call: Call, obstacle: Exception | None = None) -> Call | None:
        group = (call.path, call.function, _is_toy(call))
        if call.id in self._seen or (not obstacle and self._counts[group] >= MAX_CALLS):
            return None
        self._seen.add(call.id)
        self._models.stop_watching_eager()
        if not obstacle:
            self._survey.steadiness.note_news()
        self._counts[group] += 1
        why = f"{call.function}: {obstacle}" if obstacle else None
        return replace(call, home=self._home(), obstacle=why)

    def _close(self, entered: _OpenCall, result: object) -> None:
        if (call := entered.call) is None or not entered.launches:
            return
        if not call.obstacle and not _is_toy(call):
            torch.save(sample_outputs(result), store.folder() / f"{call.id}.outputs")
        # Launches from outside any function all share one id.
        name = codec.digest([call.id, [launch.kernel for launch in entered.launches]])
        call = replace(call, launches=tuple(entered.launches))
        store.write_json(self._folder / f"{name}.call", call)
        if entered.arguments is None:
            self._seen.discard(call.id)

    def _home(self) -> ImportContext:
        folders = [self.locate(entry) for entry in sys.path if isinstance(entry, str)]
        script = getattr(sys.modules["__main__"], "__file__", None)
        import_path = tuple(dict.fromkeys(filter(None, folders)))
        return ImportContext(import_path, script and self.locate(script))


def _is_toy(call: Call) -> bool:
    return device.has_gpu() and call.nbytes < TOY_BYTES
