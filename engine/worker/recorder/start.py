"""Sets one Python process of a command up for what this run of the command is for."""

import os
import random
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from kernelopt.engine.worker.recorder.models import ModelWatcher
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.models import Order
from kernelopt.engine.worker.recording.process import ORDER
from kernelopt.engine.worker.system import copy_on_write, logs


def start(root: Path, folder: Path) -> Callable[[str], None]:
    """Return a function to call with each of the user's files that imports something."""
    logs.configure()
    copy_on_write.watch_native_writers(root)
    order = store.read_json(Order, folder / ORDER)
    if os.environ.get("TRITON_INTERPRET") == "1":
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()
    # Each run has to make the same calls, even if the command draws their shapes.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(zlib.crc32(os.environ.get("RANK", "").encode()))
    if order.model is None:
        from kernelopt.engine.worker.recorder.calls import Recorder

        return Recorder(root, folder, order.command).note_import
    if order.purpose == "serve":
        from kernelopt.engine.worker.recorder.takeover import Takeover

        handle = Takeover(root, folder, order, lambda: watcher.stop()).handle
    else:
        from kernelopt.engine.worker.recorder.steps import StepTimer

        handle = StepTimer(folder, order.model).handle
    is_eager = bool(order.model.target.compile_hint)
    watcher: ModelWatcher = ModelWatcher(root, order.command, handle, watches_eager=is_eager)
    return lambda file: None
