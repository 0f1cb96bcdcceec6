"""Trains a workload with plain torch.compile, as its user would, and prints the losses as JSON.

python train.py FILE FACTORY STEPS INDUCTOR_OPTIONS [AUTOCAST_DTYPE]

If GPU_LOCK names a lock file, it takes its turn with the other runs that use that file.
"""

import json
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.processes import gpu_lock
from kernelopt.engine.worker.system.gpu_lock import Access, GpuLock

LEARNING_RATE = 3e-4


def open_lock(path):
    """This is a worker's lock, whose requests need no engine to answer them."""
    file = gpu_lock.GpuLock(path, Clock(math.inf, lambda _: None))
    lock = GpuLock(SimpleNamespace(write=file.serve, flush=tuple, readline=bytes), Access.SHARE)
    lock.release_while_compiling()
    return lock


def losses(model, inputs, steps, options, autocast, lock):
    """On one batch, which it learns by heart. The optimizer keeps the weights in fp32."""
    compiled, weights = torch.compile(model, options=options), list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, LEARNING_RATE, fused=True)
    for step in range(steps):
        torch.manual_seed(step)
        with torch.autocast(weights[0].device.type, autocast, enabled=autocast is not None):
            loss = compiled(*inputs)
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            # A convolution's gradient is channels-last, and fused AdamW needs the weight's layout.
            master.grad = torch.empty_like(master).copy_(gradient)
        if lock:  # all is compiled by now, and the optimizer's state is large
            lock.acquire(Access.TURN)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        yield loss.detach().clone()  # a CUDA graph overwrites its outputs


def main(file, factory, steps, options, autocast=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()
    from kernelopt.engine.worker.system.sources import import_file
    from kernelopt.runtime.hook import active

    if lock := "GPU_LOCK" in os.environ and open_lock(os.environ["GPU_LOCK"]):
        lock.acquire()
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = getattr(import_file(Path(file)), factory)()
    dtype = autocast and getattr(torch, autocast)
    steps = losses(model.train(), inputs, int(steps), json.loads(options), dtype, lock)
    curve = torch.stack([*steps]).tolist()
    if lock:
        lock.release()
    hits = sum(each.hits.total() for each in active().values())
    misses = [miss for each in active().values() for miss in each.misses]
    print(json.dumps({"losses": curve, "hits": hits, "misses": misses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
