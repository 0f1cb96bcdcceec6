"""What the commands share: the workloads as targets, and each one's run directory."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import kernelopt
from benchmarks.rows import add_commit_flag
from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.backend import InductorBackend
from kernelopt.engine.backends.inductor.prune import FolderPruner
from kernelopt.engine.config import parse_duration
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import LoadPatched
from kernelopt.engine.core.types import Host, Job, Settings, Target
from kernelopt.engine.model_pipeline import ModelPipeline
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory

ROOT, FILE = Path(__file__).resolve().parent, "workloads.py"
LANGUAGE = (
    *("llama_prefill", "llama_padded", "llama_train", "qwen3_train", "moe_prefill"),
    *("llama_decode_1", "llama_decode_32", "gpt2_train", "bert", "minilm", "t5_encoder"),
)
NAMES = (
    *(*LANGUAGE, "vit", "dit", "vae_decoder", "resnet50", "convnext", "swin", "efficientnet"),
    *("vit_train", "resnet26_train"),
)
VISION = NAMES[len(LANGUAGE) :]
UNTUNED = ("regnet", "mixer", "poolformer")  # families that no rule was written or tuned for
TRAINING = tuple(name for name in NAMES if name.endswith("_train"))
AUTOCAST = ("gpt2_train", "vit_train", "resnet26_train")  # these keep their weights in fp32
# These are launch-bound, so both arms use CUDA graphs. No gain may come from a change of mode.
CUDA_GRAPHS = (
    *("llama_decode_1", "llama_decode_32", "minilm"),
    *("efficientnet", "vit_train", "resnet26_train"),
)
DYNAMIC = ("llama_prefill_lengths", "llama_prefill_outside")  # for lengths.py alone
MODES = ("compete", "keep")


def parser(description, names=(), others=()):
    """Without any name, a command takes `names`. The `others` have to be asked for."""

    def known(name):
        if name not in (choices := (*names, *others)):
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(choices)}")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if names:
        parser.add_argument("names", nargs="*", type=known, default=names, metavar="NAME")
    parser.add_argument(
        "--runs", type=Path, default=Path("kernelopt-runs/models"), help="run directories"
    )
    parser.add_argument("--budget", type=parse_duration, default="6m", help="for each workload")
    parser.add_argument("--library-calls", choices=MODES, default=MODES[0])
    parser.add_argument("--python", help="an interpreter with torch and the models' libraries")
    parser.add_argument("--small", action="store_true", help="sizes that run without a GPU")
    add_commit_flag(parser)
    parser.add_argument(
        "--jobs", type=int, default=1, help="above 1, all that use --runs take turns on the GPU"
    )
    return parser


def target_of(name, arguments):
    factory = f"{name}_small" if arguments.small else name
    options = {"mode": "reduce-overhead"} if name in CUDA_GRAPHS else {}
    return Target(
        f"{FILE}:{factory}",
        FILE,
        factory=factory,
        train=name in TRAINING,
        compile={"dynamic": True} if name in DYNAMIC else options,
        autocast="bfloat16" if name in AUTOCAST else None,
    )


def run_of(name, arguments, *, shares_gpu=False):
    """The job, and the directory that it runs into."""
    target, mode = target_of(name, arguments), arguments.library_calls
    directory = RunDirectory(arguments.runs.resolve() / f"{target.factory}-{mode}")
    directory.path.mkdir(parents=True, exist_ok=True)
    lock = str(directory.path.with_name("gpu.lock")) if shares_gpu or arguments.jobs > 1 else None
    host = Host(arguments.python, memory=str(directory.path / "memory"), gpu_lock=lock)
    settings = Settings(arguments.budget, library_calls=arguments.library_calls)
    return Job(str(ROOT), (target,), settings, host), directory


@contextlib.contextmanager
def workspace_for(job):
    with open_workspace(ROOT, job.host, Clock(job.settings.budget_s, lambda _: None)) as workspace:
        yield workspace


def patched_copy(workspace, changes):
    return Checkout(ROOT).patched(changes).lay_out(workspace.staged, [FILE])


@contextlib.contextmanager
def load_patched(job, target, changes, **options):
    """Yield a new process that has compiled the target both ways, and what the patch launched."""
    with workspace_for(job) as workspace:
        root = patched_copy(workspace, changes)
        request = LoadPatched(str(root), target, str(root / FOLDER), adds_rewrites=True, **options)
        with contextlib.closing(Worker(workspace, "confirm")) as worker:
            yield worker, worker.ask(request)


def run_script(name, job, workspace, *arguments):
    """Run a script of this folder as a user's program, and return the JSON that it prints last."""
    paths = [Path(kernelopt.__file__).parents[1], os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    environment |= {"GPU_LOCK": job.host.gpu_lock} if job.host.gpu_lock else {}
    done = subprocess.run(
        [job.host.python or sys.executable, ROOT / name, *arguments],
        env=os.environ | workspace.worker_env | environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def untimed_patch(job, directory):
    """A run without a GPU makes no patch, so what passes gates 1 to 3 is written out here."""
    [target] = job.targets
    journal, checkout = Journal(directory.journal), Checkout(ROOT)
    pruner = FolderPruner(job, checkout, journal)
    with workspace_for(job) as workspace:
        backend = InductorBackend(workspace, job.settings, journal, target, checkout, pruner)
        pipeline = ModelPipeline(backend)
        pipeline.run()
    rewritten = backend.checkout
    return rewritten.patched(
        patch.build(rewritten, target, backend.profile(), pipeline.passed)
    ).patch
