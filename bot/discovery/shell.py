"""Splits shell text into its simple commands, well enough to see which files they name."""

import itertools
import re
import shlex
from collections.abc import Iterator

from kernelopt.engine.core.logs import ignoring

_OPERATORS = "();<>|&\n"
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*")


def split_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each command. Nothing is expanded, and nothing is run."""
    for is_operator, words in itertools.groupby(_split_words(text), _is_operator):
        if not is_operator:
            yield list(words)


def _split_words(text: str) -> Iterator[str]:
    code = _COMMENT.sub("", text).replace("\\\n", " ")
    lexer = shlex.shlex(code, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    with ignoring("splitting a command", ValueError):  # such as a lone quote in a here-document
        yield from lexer


def _is_operator(word: str) -> bool:
    return bool(word) and not word.strip(_OPERATORS)
