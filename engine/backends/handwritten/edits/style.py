"""Keeps a user's file formatted, if black or ruff would have left it as it was."""

import subprocess

from ruff import find_ruff_bin

from kernelopt.engine.core.logs import ignoring

WIDTHS = (88, 100, 120, 79)  # both tools' default, and the usual others


def keep(before: str, after: str) -> str:
    """Return `after` formatted as `before` is. That changes no fingerprint.

    Ruff goes last, since black accepts its layouts more often than it accepts black's.
    """
    newline = "\r\n" if "\r\n" in before else "\n"
    before, text = (each.replace(newline, "\n") for each in (before, after))
    with ignoring("formatting an edit", ValueError, subprocess.CalledProcessError):
        for width in WIDTHS:
            if used := [run for run in (_run_black, _run_ruff) if run(before, width) == before]:
                for run in used:
                    text = run(text, width)
                return text.replace("\n", newline)
    return after


def _run_black(text: str, width: int) -> str:
    import black  # it imports slowly

    return black.format_str(text, mode=black.Mode(line_length=width))


def _run_ruff(text: str, width: int) -> str:
    command = [find_ruff_bin(), "format", "--isolated", f"--line-length={width}", "-"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return done.stdout.decode()
