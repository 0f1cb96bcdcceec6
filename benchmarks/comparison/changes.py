"""The changes that the benchmark makes to its workloads."""

from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads")
NEXT_LINE = "\n        "


@dataclass(frozen=True)
class Change:
    """This replaces some text in a workload. The line where that starts is the one to blame."""

    kind: str
    file: str
    old: str
    new: str
    factory: str = "build"

    def apply(self):
        """Return the base's text, the head's, and the line to blame as FILE:LINE."""
        text = (WORKLOADS / self.file).read_text()
        before, after = text.split(self.old)
        return text, before + self.new + after, f"{self.file}:{len(before.splitlines())}"


def insert(kind, file, statement, before, factory="build"):
    return Change(kind, file, before, statement + NEXT_LINE + before, factory)


SEEDED = (
    # At a large batch, the host is far enough ahead that this break costs nothing.
    insert("graph-break", "vit.py", "print(end='')", "return x + self.down", "build_one_image"),
    insert("graph-break", "llama.py", "print(end='')", "return self.weight * (wide"),
    insert("host-sync", "gpt2.py", "self.peak = hidden.max().item()", "return x + self.down"),
    insert("host-sync", "llama.py", "if hidden.isnan().any(): return x", "return x + self.down"),
    insert("copy", "vit.py", "qkv = qkv.half()", "q, k, v = qkv"),
    Change(
        "copy",
        "llama.py",
        "hidden = functional.silu(self.gate(y)) * self.up(y)",
        f"gate, up = (y @ torch.cat([self.gate.weight, self.up.weight]).T).chunk(2, -1){NEXT_LINE}"
        "hidden = functional.silu(gate) * up",
    ),
    Change(
        "wider-dtype",
        "llama.py",
        "self.down(hidden)",
        "(hidden.float() @ self.down.weight.float().T).to(x.dtype)",
    ),
    Change(
        "wider-dtype",
        "gpt2.py",
        "self.head(self.norm(x))",
        "self.norm(x).float() @ self.head.weight.float().T",
    ),
    Change(
        "attention",
        "gpt2.py",
        "is_causal=True",
        "q.new_ones(2 * x.shape[1:2], dtype=torch.bool).tril()",
    ),
    Change(
        "attention",
        "vit.py",
        "y = functional.scaled",
        f"with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):{NEXT_LINE}"
        "    y = functional.scaled",
    ),
    Change("unaligned-matmul", "gpt2.py", "(width, vocabulary,", "(width, vocabulary - 47,"),
    Change("unaligned-matmul", "vit.py", "hidden = 4 * width", "hidden = int(4.001 * width) | 1"),
)
THREE_PERCENT = Change("more-work", "stack.py", "33", "34")


def make_equal_work(number):
    """Change a constant. Each number makes other kernels, which are compiled and tuned anew."""
    factory = "build_launch_bound" if number % 2 else "build_shallow"
    return Change("none", "stack.py", "1e-5", f"{101 + number}e-7", factory)
