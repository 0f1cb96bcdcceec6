"""A default branch with stale replacements, for tests of the scheduled check."""

from dataclasses import replace
from pathlib import Path

from kernelopt.engine import check
from kernelopt.engine.core.types import Retired, Stale
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import patch_sha256
from tests.support import recorded, standin

H200 = recorded.result().environment


def finds(status, **environment):
    here = replace(H200, **environment)

    def checker(root, *_):
        [folder] = folders.find(Checkout(root))
        [entry] = folders.entries_in(Checkout(root), folder)
        stale = Stale(entry.target.name, str(folder), here.gpu, (entry.file,), "why")
        found = (stale.target, stale.folder, status, "why", entry.target)
        return check.Checkup((check.Checked(*found, stale if status == "stale" else None),), here)

    return checker


def removes(extra=None):
    def engine(job, directory, _):
        checkout = Checkout(Path(job.root))
        [folder] = folders.find(checkout)
        patch = {
            **folders.set_records(checkout, folder, []),
            **folders.remove_folder(checkout, folder),
        }
        patch |= extra or {}
        directory.write_patch(patch)
        result = standin.without_a_gain("kept")
        retired = (Retired(result.targets[0].name, "kernel.py", ("kernel",), "it is stale"),)
        changes = {"retired": retired, "patch_sha256": patch_sha256(patch)}
        directory.write_result(replace(result, head_sha=job.head_sha, **changes))

    return engine


def with_replacements(bot):
    bot.project.push("main", recorded.patch())
    bot.checker, bot.engine = finds("stale"), removes()
    return bot


def weekly(bot):
    return bot.handle("schedule", {"schedule": "17 3 * * 1"})
