"""Logging for errors that the program can do without. `--verbose` shows these lines."""

import logging


class ignoring:
    """This suppresses `errors` as `contextlib.suppress` does, and logs that `what` was given up.

    As a generator it would keep the failed frames, and their tensors, alive on Python 3.12.
    """

    def __init__(self, what: str, *errors: type[BaseException]) -> None:
        self._what, self._errors = what, errors

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if is_ignored := isinstance(error, self._errors):
            logging.getLogger("kernelopt").debug("gave up %s: %s", self._what, repr(error))
        return is_ignored
