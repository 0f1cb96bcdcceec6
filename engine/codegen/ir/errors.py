"""How the parser, a pass or a rule says that it does not apply."""


class Unsupported(Exception):
    """The parser, a pass or a rule does not apply to these kernels. The message says why."""


def require(condition: object, reason: str) -> None:
    """Raise `Unsupported` with the reason unless the condition holds."""
    if not condition:
        raise Unsupported(reason)
