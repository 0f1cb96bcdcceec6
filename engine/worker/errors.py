"""Defines the worker's exceptions, and turns any exception into one line that names its cause."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from kernelopt.engine.core.measurements import Violation
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.core.types import Target

MAX_MESSAGE_LENGTH = 600


class UserCodeError(Exception):
    """The user's own code raised an exception, or does not have the expected form."""


class NeedsCommand(Exception):
    """The target's model lives in its command, so that process has to answer the request."""

    def __init__(self, root: Path, target: Target) -> None:
        super().__init__(target.name)
        self.root, self.target = root, target


class TooLarge(Exception):
    """The inputs are too large to make on a machine without a GPU."""


class ViolationError(Exception):
    """A candidate broke one of the gates' rules, for example by writing out of bounds."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(detail)
        self.violation = Violation(rule, detail)


class OutOfDomain(Exception):
    """The baseline itself refuses these inputs, so they show nothing about a candidate."""


class NoFloat64Form(Exception):
    """The baseline cannot be computed in float64. The message says why."""


def is_users_file(root: Path, file: Path) -> bool:
    return file.is_relative_to(root) and "site-packages" not in file.parts


def describe(error: BaseException) -> str:
    # Triton wraps an error once for each jit function that it passes through.
    while type(error).__module__.startswith("triton") and error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    first_paragraph = " ".join(text.strip().split("\n\n")[0].split())
    message = f"{type(error).__name__}: {first_paragraph}".removesuffix(": ")
    return redact(message)[:MAX_MESSAGE_LENGTH]  # a token cut in two would not be recognized


@contextlib.contextmanager
def blame_user(root: Path) -> Iterator[None]:
    """Turn an exception into a `UserCodeError` at the last line that ran in the user's files."""
    try:
        yield
    except (UserCodeError, NeedsCommand, TooLarge, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        stack = traceback.extract_tb(error.__traceback__)
        message = describe(error)
        if frames := [frame for frame in stack if is_users_file(root, Path(frame.filename))]:
            last = frames[-1]
            message = f"{Path(last.filename).relative_to(root)}:{last.lineno}: {message}"
            if isinstance(error, AssertionError) and last.line:
                message += f" ({last.line[:200]})"
        if isinstance(error, ModuleNotFoundError):
            message += f" (in {sys.executable}; --python names another interpreter)"
        raise UserCodeError(message) from error
