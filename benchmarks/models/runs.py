"""What the two commands share: the workloads as targets, and each one's run directory."""

import argparse
import contextlib
from pathlib import Path

from kernelopt.engine.config import parse_duration
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Host, Job, Settings, Target
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.checkout import Checkout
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
TRAINING = tuple(name for name in NAMES if name.endswith("_train"))
AUTOCAST = ("gpt2_train", "vit_train", "resnet26_train")  # these keep their weights in fp32
# These are launch-bound, so both arms use CUDA graphs. No gain may come from a change of mode.
CUDA_GRAPHS = (
    *("llama_decode_1", "llama_decode_32", "minilm"),
    *("efficientnet", "vit_train", "resnet26_train"),
)
MODES = ("compete", "keep")


def parser(description, names):
    def known(name):
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", type=known, default=names, metavar="NAME")
    parser.add_argument(
        "--runs", type=Path, default=Path("kernelopt-runs/models"), help="run directories"
    )
    parser.add_argument("--budget", type=parse_duration, default="6m", help="for each workload")
    parser.add_argument("--library-calls", choices=MODES, default=MODES[0])
    parser.add_argument("--python", help="an interpreter with torch and the models' libraries")
    parser.add_argument("--small", action="store_true", help="sizes that run without a GPU")
    return parser


def run_of(name, arguments, *, shares_gpu=False):
    """The job, and the directory that it runs into."""
    factory = f"{name}_small" if arguments.small else name
    target = Target(
        f"{FILE}:{factory}",
        FILE,
        factory=factory,
        train=name in TRAINING,
        compile={"mode": "reduce-overhead"} if name in CUDA_GRAPHS else {},
        autocast="bfloat16" if name in AUTOCAST else None,
    )
    directory = RunDirectory(arguments.runs.resolve() / f"{factory}-{arguments.library_calls}")
    directory.path.mkdir(parents=True, exist_ok=True)
    lock = str(directory.path.with_name("gpu.lock")) if shares_gpu else None
    host = Host(arguments.python, memory=str(directory.path / "memory"), gpu_lock=lock)
    settings = Settings(arguments.budget, library_calls=arguments.library_calls)
    return Job(str(ROOT), (target,), settings, host), directory


@contextlib.contextmanager
def workspace_for(job):
    with open_workspace(ROOT, job.host, Clock(job.settings.budget_s, lambda _: None)) as workspace:
        yield workspace


def patched_copy(workspace, patch):
    return Checkout(ROOT).patched(patch).lay_out(workspace.staged, [FILE])
