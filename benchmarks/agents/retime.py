"""One more timing in a fresh process: the agents' patch beside the patch without them."""

from pathlib import Path, PurePosixPath

from kernelopt.engine import manifest
from kernelopt.engine.checkout import Checkout
from kernelopt.engine.clock import Clock
from kernelopt.engine.crew import fresh_seed
from kernelopt.engine.gates import performance
from kernelopt.engine.kernels.cases import Case
from kernelopt.engine.kernels.commands import Commands
from kernelopt.engine.kernels.protocol import Replay, TimeEdit
from kernelopt.engine.protocol import LoadPatched, TimeModel
from kernelopt.engine.workspace import open_workspace


def retime(job, before, after):
    [target], checkout = job.targets, Checkout(Path(job.root))
    old, new = (checkout.patched(run.read_patch()) for run in (before, after))
    with (
        open_workspace(checkout.root, job.host, Clock(job.settings.budget_s, print)) as workspace,
        Commands(workspace) as commands,
    ):
        root, worker = new.lay_out(workspace.staged / "after"), commands.crew.confirmer
        worker.start()
        if target.kind == "model":
            folder = PurePosixPath(target.path).with_name(manifest.FOLDER)
            previous = old.patch and str(old.lay_out(workspace.staged / "before") / folder)
            worker.ask(LoadPatched(str(root), target, str(root / folder), previous or None))
            requests = [TimeModel(fresh_seed())]
        else:
            edited = {each.region for each in after.read_result().targets[0].replacements}
            calls = commands.recording(*target.commands).calls
            calls = [c for c in calls if any(Case(c, it).id in edited for it in c.launches)]
            replays = (
                Replay(str(root), c, target.kind, old.read(c.path).decode(), None) for c in calls
            )
            requests = [TimeEdit(replay, fresh_seed()) for replay in replays]
        return [performance.summarise(case) for it in requests for case in worker.ask(it).cases]
