"""One more timing in a fresh process: the agents' patch beside the patch without them."""

from pathlib import Path, PurePosixPath

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import Replay, TimeEdit
from kernelopt.engine.core.protocol import LoadPatched
from kernelopt.engine.core.recording import Case
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.replacements import manifest
from kernelopt.engine.search.confirm import time_model
from kernelopt.engine.store.checkout import Checkout


def retime(job, before, after):
    [target], checkout = job.targets, Checkout(Path(job.root))
    old, new = (checkout.patched(run.read_patch()) for run in (before, after))
    with (
        open_workspace(checkout.root, job.host, Clock(job.settings.budget_s, print)) as workspace,
        Commands(workspace) as commands,
    ):
        root, worker = new.lay_out(workspace.staged / "after"), commands.pool.confirmer
        worker.start()
        if target.kind == "model":
            folder = PurePosixPath(target.path).with_name(manifest.FOLDER)
            previous = old.patch and str(old.lay_out(workspace.staged / "before") / folder)
            worker.ask(LoadPatched(str(root), target, str(root / folder), previous or None))
            timings = [time_model(worker)]
        else:
            edited = {each.region for each in after.read_result().targets[0].replacements}
            calls = commands.recording(*target.commands).calls
            calls = [c for c in calls if any(Case(c, it).id in edited for it in c.launches)]
            replays = (
                Replay(str(root), c, target.kind, old.read(c.path).decode(), None) for c in calls
            )
            timings = [worker.ask(TimeEdit(replay, fresh_seed())) for replay in replays]
        return [performance.summarize(case) for it in timings for case in it.cases]
