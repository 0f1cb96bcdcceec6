"""Tells a reviewer what a patch changes, why that is safe, and how to undo it."""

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
`torch.compile` runs for the lines listed below changes, and any identical kernels in that process.
- Four gates passed, whose evidence is below. Each kernel is plain Triton that lowers no precision \
(static), and is as close to float64 as the compiler's on hard inputs (correctness). So is the \
whole model, imported with this patch (model), and its whole call is faster (performance).
- A replacement runs only in place of the very code that it was verified against, with verified \
shapes, dtypes, TF32 setting and versions of torch and Triton, on a GPU of the same architecture \
and number of SMs. Anywhere else the compiler's own kernel runs. So a later change to the model \
can lose the speedup, but cannot run a stale kernel.
- Importing the folder loads no compiler. An import hook waits until your program loads it, and \
then wraps two private functions of `torch.compile`, to edit the code that it generates. An error \
in matching or compiling a replacement falls back to the compiler's kernels. An error at a \
launch, such as running out of memory, is raised as usual.
- `KERNELOPT_REPORT=1` prints which replacements ran, and why the others did not."""
_FP16X3 = """
- fp16x3 is not half precision. It splits each fp32 number into two fp16 halves, sums three exact \
products in fp32, and redoes in plain fp32 what the halves cannot hold. Its error is below."""


def render_files(result: Result) -> str:
    changes = sorted(result.files, key=lambda each: (each.is_removed, [*_ROLES].index(each.role)))
    rows = [(_name(it), "Removed." if it.is_removed else _ROLES[it.role]) for it in changes]
    return render_table(("Path", "What it is"), rows, "Files in this patch")


def render_safety(result: Result) -> str:
    models = [target for target in result.improved if target.kind == "model"]
    recipes = (each.recipe for target in models for each in target.replacements)
    splits = any(recipe and recipe.rule.startswith("fp16x3") for recipe in recipes)
    return _SAFE + _FP16X3 * splits if models else ""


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
