import torch
import triton
from candidate import BLOCK, Candidate
from memory import add, bump_then_multiply

CONFIGS = [triton.Config({"BLOCK": BLOCK}), triton.Config({"BLOCK": BLOCK // 2})]

tuned_add = triton.autotune(CONFIGS, ["count"])(add)
tuned_bump = triton.autotune(CONFIGS, ["count"], restore_value=["x"])(bump_then_multiply)
carelessly_tuned_bump = triton.autotune(CONFIGS, ["count"])(bump_then_multiply)


def grid(arguments):
    return (triton.cdiv(arguments["count"], arguments["BLOCK"]),)


class BumpThenMultiply(Candidate):
    def forward(self, x, y):
        out = torch.empty_like(x)
        kernel = carelessly_tuned_bump if self.fault == "does not restore x" else tuned_bump
        kernel[grid](x, y, out, x.numel(), FAULT="")
        return out


class Add(Candidate):
    def forward(self, x, y):
        out = torch.empty_like(x)
        fixed = grid({"count": x.numel(), "BLOCK": BLOCK})
        tuned_add[fixed if self.fault == "one grid for all" else grid](x, y, out, x.numel())
        return out
