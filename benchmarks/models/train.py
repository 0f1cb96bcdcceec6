"""Trains a workload with plain torch.compile, as its user would, and prints the losses as JSON.

python train.py FILE FACTORY STEPS INDUCTOR_OPTIONS [AUTOCAST_DTYPE]
"""

import json
import os
import sys
from pathlib import Path

import torch

LEARNING_RATE = 3e-4


def losses(model, inputs, steps, options, autocast):
    """On one batch, which it learns by heart. The optimizer keeps the weights in fp32."""
    compiled, weights = torch.compile(model, options=options), list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, LEARNING_RATE)
    for step in range(steps):
        torch.manual_seed(step)
        with torch.autocast(weights[0].device.type, autocast, enabled=autocast is not None):
            loss = compiled(*inputs)
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        yield loss.item()


def main(file, factory, steps, options, autocast=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()
    from kernelopt.engine.worker.system.sources import import_file
    from kernelopt.runtime.hook import active

    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = getattr(import_file(Path(file)), factory)()
    dtype = autocast and getattr(torch, autocast)
    curve = list(losses(model.train(), inputs, int(steps), json.loads(options), dtype))
    hits = sum(each.hits.total() for each in active().values())
    print(json.dumps({"losses": curve, "hits": hits}))


if __name__ == "__main__":
    main(*sys.argv[1:])
