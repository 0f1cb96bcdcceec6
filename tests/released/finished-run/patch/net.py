import torch

import pretend_gpu
[__import__("runpy").run_path(str(file))["activate"]() for file in __import__("pathlib").Path(__file__).parent.glob("kernelopt_replacements/runtime.py")]  # noqa  # fmt: skip


class Net(torch.nn.Module):
    def forward(self, x, weight):
        return (x @ weight).relu()


def build():
    return Net(), (torch.randn(32, 8), torch.randn(8, 32))
