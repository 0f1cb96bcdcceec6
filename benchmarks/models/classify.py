"""Runs a classifier under plain torch.compile, and prints each image's two best classes as JSON.

python classify.py FILE FACTORY

If GPU_LOCK names a lock file, it takes its turn with the other runs that use that file.
"""

import json
import os
import sys
from pathlib import Path

import torch
from train import open_lock


def main(file, factory):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()
    from timm.data import ImageNetInfo

    from kernelopt.engine.worker.system.sources import import_file
    from kernelopt.runtime.hook import active

    model, images = getattr(import_file(Path(file)), factory)()
    if lock := "GPU_LOCK" in os.environ and open_lock(os.environ["GPU_LOCK"]):
        lock.acquire()
    with torch.no_grad():
        best = torch.compile(model.to(device).eval())(images.to(device)).topk(2)
    rows, name = (
        zip(best.values.tolist(), best.indices.tolist(), strict=True),
        ImageNetInfo().index_to_description,
    )
    leaders = [[*zip(logits, map(name, classes), strict=True)] for logits, classes in rows]
    if lock:
        lock.release()
    hits = sum(each.hits.total() for each in active().values())
    print(json.dumps({"leaders": leaders, "hits": hits}))


if __name__ == "__main__":
    main(*sys.argv[1:])
