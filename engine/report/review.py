"""Tells a reviewer what a patch changes, why that is safe, and how to undo it."""

from kernelopt.engine.core.matches import PROPOSER
from kernelopt.engine.core.types import FileChange, FileRole, Result
from kernelopt.engine.report.sections import render_table
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.report.text import escape, shorten

# In the order in which they are worth reading.
_ROLES: dict[FileRole, str] = {
    "edit": "Your file, with a faster version of its kernel behind a check of the launch.",
    "activation": "Imports the folder beside it, which turns it on. Nothing else in it changes.",
    "build": "Tells your build about the folder, so that a wheel holds it.",
    "kernels": "Triton kernels that stand in for some of torch.compile's own.",
    "data": "Generated. For each replacement: what it replaces, when it runs, and its launches.",
    "runtime": "kernelopt's runtime, copied as it is. It needs only torch and Triton.",
}
_SAFE = """\
**Why it is safe**

- Your model's code and weights stay as they are, and its results do to within rounding. Only what \
`torch.compile` runs for the lines listed below changes, and any identical code in that process.
- Four gates passed, whose evidence is below. Each replacement keeps your dtypes (static), and is \
within its bound of float64 on hard inputs (correctness). So is the whole model, imported with \
this patch (model), and its whole call is faster (performance).
{kinds}
- Importing the folder loads no compiler. An import hook waits until your program loads it, and \
then wraps two private functions of `torch.compile`, to edit what it traces and generates. An \
error in matching a replacement, or in compiling one of its kernels, falls back to the compiler's \
kernels. Any other, such as running out of memory at a launch, is raised as usual.
- `KERNELOPT_REPORT=1` prints which replacements ran, and why the others did not."""
SAFE_KERNELS = """\
- Each kernel is plain Triton that lowers no precision. It runs only in place of the very code \
that it was verified against, with verified shapes, dtypes, TF32 setting and versions of torch \
and Triton, on a GPU of the same architecture and number of SMs. Anywhere else the compiler's own \
kernel runs. So a later change to the model can lose the speedup, but cannot run a stale kernel."""
SAFE_REWRITES = """\
- Each graph rewrite computes the same with other calls of torch's or with plain Triton kernels, \
within twice the baseline's error. One of attention may round its softmax to the inputs' 16 bits \
and draw other dropout, and a NaN or Inf at a masked position need not spread.
- A rewrite is matched and proven again in every graph that your process compiles, from its \
operations and never from a tensor's values. It needs the verified dtypes, GPU and versions, and \
sizes in the verified range. The exception is a graph with dynamic sizes, which stays rewritten \
outside that range: the proof holds there, but no gate ran there."""
_FP16X3 = """
- fp16x3 is not half precision. It splits each fp32 number into two fp16 halves, sums three exact \
products in fp32, and redoes in plain fp32 what the halves cannot hold. Its error is below."""


def render_files(result: Result) -> str:
    changes = sorted(result.files, key=lambda each: (each.is_removed, [*_ROLES].index(each.role)))
    rows = [(_name(it), "Removed." if it.is_removed else _ROLES[it.role]) for it in changes]
    return render_table(("Path", "What it is"), rows, "Files in this patch")


def render_safety(result: Result) -> str:
    models = [target for target in result.improved if target.kind == "model"]
    replacements = [each for target in models for each in target.replacements]
    splits = any(it.recipe and it.recipe.rule.startswith("fp16x3") for it in replacements)
    has_kernels = any(it.proposer != PROPOSER for it in replacements)
    has_rewrites = any(target.rewrites for target in models)
    kinds = [SAFE_KERNELS] * has_kernels + [SAFE_REWRITES] * has_rewrites
    return _SAFE.format(kinds="\n".join(kinds)) + _FP16X3 * splits if models else ""


def render_undo(result: Result) -> str:
    if not result.improved or not result.files:
        return ""
    text = "**To undo it,** revert this change."
    if any(target.kind == "model" for target in result.improved):
        outside = (it.path for it in result.files if it.role in ("activation", "build"))
        places = escape(shorten(", ".join(outside), 400)) or "your code and your build"
        text += (
            " To turn the replacements off with no change to the code, start with"
            " `KERNELOPT_DISABLE=1`."
            " To remove them later, delete `kernelopt_replacements/` and the lines that name it in"
            f" {places}."
        )
    return text


def _name(change: FileChange) -> str:
    return change.path + f" ({pluralize(change.count, 'file')})" * change.path.endswith("/")
