"""Finds how much memory a model's largest tensors take, without allocating them."""

import os
from pathlib import Path
from typing import Any

import torch

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.protocol import Footprints
from kernelopt.engine.worker.compat import TorchDispatchMode
from kernelopt.engine.worker.system import device, sources
from kernelopt.engine.worker.system.tensors import named_tensors

MAX_OPERATIONS = 1000  # a recurrent model's later steps are like its first


class _LargestTensor(TorchDispatchMode):
    nbytes = count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if self.count > MAX_OPERATIONS:
            raise RuntimeError(f"it has over {MAX_OPERATIONS} operations")
        result = func(*args, **(kwargs or {}))
        sizes = (tensor.untyped_storage().nbytes() for _, tensor in named_tensors("", result))
        self.nbytes = max([self.nbytes, *sizes])
        return result


def measure(paths: tuple[str, ...]) -> Footprints:
    if device.has_gpu():
        available = torch.cuda.get_device_properties(0).total_memory
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes, counts = zip(*(_measure_one(Path(path)) for path in paths), strict=True)
    return Footprints(available, sizes, counts)


def _measure_one(path: Path) -> tuple[int, int]:
    """Return the bytes, as far as it runs on the meta device, and the number of operations."""
    largest, given = _LargestTensor(), 0  # type: ignore[no-untyped-call]
    count = MAX_OPERATIONS  # a model that stops may be deep, and a sweep must not start it last
    # The user's code may raise anything, and its own run will say what is wrong with it.
    with ignoring(f"tracing {path.name}", Exception), torch.device("meta"), torch.no_grad():
        file = sources.import_file(path)
        model, inputs = file.Model(*file.get_init_inputs()).eval(), file.get_inputs()
        given = sum(t.nbytes for _, t in named_tensors("", [inputs, [*model.parameters()]]))
        with largest:
            model(*inputs)
        count = largest.count
    return max(given, largest.nbytes), count
