"""Trains a patched checkout under DDP in two ranks. Each prints how often replacements ran."""

import json
import os
import runpy
import sys

import torch
from torch import distributed

from kernelopt.engine.worker.system import interpreter

interpreter.install()
checkout, store = sys.argv[1:]
child = os.fork()  # a second import of torch would take longer than all the rest
rank = int(child == 0)
distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

torch.manual_seed(rank)
sys.path.insert(0, checkout)
model, inputs = runpy.run_path(f"{checkout}/nets.py")["trained"]()
parallel = torch.nn.parallel.DistributedDataParallel(model)
with torch.autocast("cpu", torch.bfloat16):
    output = parallel(**inputs)
output.logits.float().square().mean().backward()

[runtime] = torch._inductor.codecache.PyCodeCache._kernelopt_runtimes.values()
facts = {"hits": runtime.hits, "misses": runtime.misses}
line = json.dumps({**facts, "gradient": model.head.weight.grad.sum().item()})
os.write(sys.stdout.fileno(), f"{line}\n".encode())  # in one piece: both ranks share the pipe
distributed.barrier()
os._exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
