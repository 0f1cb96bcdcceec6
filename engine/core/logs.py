"""Logging for errors that the program can do without. `--verbose` shows these lines."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def ignoring(what: str, *errors: type[BaseException]) -> Iterator[None]:
    """Suppress `errors` as `contextlib.suppress` does, and log that `what` was given up."""
    try:
        yield
    except errors as error:
        logging.getLogger("kernelopt").debug(
            "gave up %s: %s: %s", what, type(error).__name__, error
        )
