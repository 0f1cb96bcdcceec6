"""Keeps a user's file formatted, if black would have left it as it was."""

from kernelopt.engine.core.logs import ignoring

WIDTHS = (88, 100, 120, 79)  # black's and ruff's default, and the usual others


def keep(before: str, after: str) -> str:
    """Return `after` formatted as `before` is. That changes no fingerprint."""
    import black  # it imports slowly

    newline = "\r\n" if "\r\n" in before else "\n"
    before, plain = (text.replace(newline, "\n") for text in (before, after))
    with ignoring("formatting an edit", black.InvalidInput, black.parsing.ASTSafetyError):
        for mode in (black.Mode(line_length=width) for width in WIDTHS):
            if black.format_str(before, mode=mode) == before:
                formatted = black.format_str(plain, mode=mode)
                black.assert_equivalent(plain, formatted)
                return formatted.replace("\n", newline)
    return after
