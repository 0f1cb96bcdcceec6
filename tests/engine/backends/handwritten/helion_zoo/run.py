import json
from pathlib import Path

import changed
import kernels
import moved
import torch
from pinned import block_size, block_size_into

kernels.normalise(torch.randn(16, 80).bfloat16())
kernels.normalise(torch.randn(16, 80).bfloat16(), eps=1e-6)
kernels.sum_of_exponentials(torch.randn(8, 64))
kernels.apply(torch.randn(8), kernels.double)

zeros = torch.zeros(65)
seen = {
    "pinned": block_size(zeros[:64]),
    "pinned, again": block_size(zeros[:64]),
    "pinned, by keyword": block_size(x=zeros[:64], factor=1),
    "unaligned": block_size(zeros[1:]),
    "another size": block_size(zeros[:48]),
    "pinned for another card": block_size(zeros[:40]),
    "pinned for another version": block_size(zeros[:24]),
    "pinned for another Triton": block_size(zeros[:20]),
    "pinned, and moved down": moved.block_size(zeros[:64]),
    "pinned, and changed": changed.block_size(zeros[:64]),
    "another dtype": block_size(zeros[:64].double()),
    "another number": block_size(zeros[:64], 2) / 2,
}
Path("seen.json").write_text(json.dumps({name: int(out[0]) for name, out in seen.items()}))

x, long = torch.zeros(64), torch.zeros(68)
pairs = {"apart": (x, long[:64]), "in place": (x, x), "shifted": (long[:64], long[4:])}
pairs["apart, again"] = pairs["apart"]
blocks = {name: int(block_size_into(*pair)[0]) for name, pair in pairs.items()}
Path("overlap.json").write_text(json.dumps(blocks))
