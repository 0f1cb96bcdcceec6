"""Defines the messages between the Helion proposer and the worker's Helion adapter."""

from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core.protocol import KernelJob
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
class Suggest:
    """Ask for `Suggestions` of configs to try next."""

    count: int
    seeds: tuple[Config, ...]  # they may be another kernel's, or another size's
    ranked: tuple[Ranked, ...]
    taken: tuple[Config, ...]  # suggested before, whether ranked or not


@dataclass(frozen=True)
class Generate:
    """Ask for the `Generated` Triton code of one config."""

    config: Config


@dataclass(frozen=True)
class Try:
    """Ask for a config's `Screening`. It is timed beside the leader, which cancels clock drift."""

    config: Config
    leader: Ranked


@dataclass(frozen=True)
class Generated:
    config: Config
    jobs: tuple[KernelJob, ...]  # none if Helion refuses the config
    error: str = ""  # why it does


@dataclass(frozen=True)
class Suggestions:
    configs: tuple[Generated, ...]


Question = Suggest | Generate | Try
QUESTIONS: dict[str, type[Question]] = {kind.__name__: kind for kind in (Suggest, Generate, Try)}
