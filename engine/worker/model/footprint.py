"""How much memory a model's largest tensors take, found without allocating them."""

import os
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelopt.engine.core.protocol import Footprints
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.sources import import_file
from kernelopt.engine.worker.system.tensors import named_tensors

MAX_OPERATIONS = 1000  # a recurrent model's later steps are like its first


class _Enough(Exception):
    pass


class _Largest(TorchDispatchMode):
    nbytes = count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if self.count > MAX_OPERATIONS:
            raise _Enough
        result = func(*args, **(kwargs or {}))
        sizes = (tensor.untyped_storage().nbytes() for _, tensor in named_tensors("", result))
        self.nbytes = max([self.nbytes, *sizes])
        return result


def measure(paths: tuple[str, ...]) -> Footprints:
    if device.has_gpu():
        available = torch.cuda.get_device_properties(0).total_memory
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes, counts = zip(*(_bytes_and_operations(Path(path)) for path in paths), strict=True)
    return Footprints(available, sizes, counts)


def _bytes_and_operations(path: Path) -> tuple[int, int]:
    """As far as the model runs on the meta device."""
    largest, given = _Largest(), 0  # type: ignore[no-untyped-call]
    try:
        with torch.device("meta"), torch.no_grad():
            file = import_file(path)
            model, inputs = file.Model(*file.get_init_inputs()).eval(), file.get_inputs()
            given = sum(t.nbytes for _, t in named_tensors("", [inputs, [*model.parameters()]]))
            with largest:
                model(*inputs)
    except Exception:  # noqa: BLE001 - the user's code; its own run will say what is wrong with it
        pass
    return max(given, largest.nbytes), largest.count
