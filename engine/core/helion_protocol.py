"""Defines the requests that a worker answers about the configs of a Helion kernel."""

from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core.edit_protocol import Replay
from kernelopt.engine.core.measurements import Screening
from kernelopt.engine.core.protocol import KernelJob, Request
from kernelopt.engine.core.recording import Overlap

Config = dict[str, Any]  # the keywords of a `helion.Config`


@dataclass(frozen=True)
class Details:
    """These are the `details` of a recorded Helion launch."""

    config: Config  # the one that the code used
    arguments: str  # as a pin tells calls apart
    version: str  # Helion's
    family: str  # equal for kernels whose configs have the same form, at any size
    tuning_s: float = 0.0  # what this call spent in Helion's tuner
    overlap: Overlap = ()
    is_pinned: bool = False  # `config` is an earlier pin's


@dataclass(frozen=True)
class Ranked:
    config: Config
    ms: float | None  # None: it does not compile, does not run, or is wrong


@dataclass(frozen=True)
class Generated:
    config: Config
    jobs: tuple[KernelJob, ...]  # none if Helion refuses the config
    error: str = ""  # why it does


@dataclass(frozen=True)
class Suggest(Request[tuple[Generated, ...]]):
    """Suggest configs to try next, each with its code."""

    replay: Replay
    count: int
    seeds: tuple[Config, ...]  # they may be another kernel's, or another size's
    ranked: tuple[Ranked, ...]
    taken: tuple[Config, ...]  # suggested before, whether ranked or not


@dataclass(frozen=True)
class Generate(Request[Generated]):
    """Generate the Triton code of one config."""

    replay: Replay
    config: Config


@dataclass(frozen=True)
class Try(Request[Screening]):
    """Screen a config. It is timed beside the leader, which cancels clock drift."""

    replay: Replay
    config: Config
    leader: Ranked
