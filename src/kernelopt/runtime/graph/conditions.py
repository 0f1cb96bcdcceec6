"""Lets a rule state its conditions, each with the reason to log if it fails."""


class NoMatch(Exception):
    """A rule does not apply. The message says why."""


def require(condition: object, otherwise: str) -> None:
    """Raise `NoMatch` unless the condition holds."""
    if not condition:
        raise NoMatch(otherwise)
