"""Keeps what a command's recording knows of its models. The models themselves are never saved."""

from dataclasses import dataclass
from typing import Literal

from kernelopt.engine.core.types import Target


@dataclass(frozen=True)
class GraphLaunch:
    """This is one launch or library call in a compiled graph."""

    name: str
    guard: str


@dataclass(frozen=True)
class RecordedModel:
    """This says at which calls a command is worth stopping, and what it launches there."""

    target: Target
    cases: tuple[int, ...] = ()  # its distinct calls, numbered among all of its calls
    launches: tuple[GraphLaunch, ...] = ()  # within the last of those
    losses: tuple[str, ...] = ()  # the outputs from which the command backpropagates
    eager_s: float = 0.0  # the time that it took, if the command does not compile it


@dataclass(frozen=True)
class Order:
    """An order tells the Python processes of a command what this run of it is for."""

    purpose: Literal["record", "serve", "time"]
    command: str
    model: RecordedModel | None = None  # the one to serve or time
    tree: str = ""  # the checkout that the engine asked for, of which the command runs in a copy
