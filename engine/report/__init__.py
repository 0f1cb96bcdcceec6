"""A run's result in words: Markdown for GitHub, and a short form for the terminal."""

from kernelopt.engine.report.markdown import render
from kernelopt.engine.report.summary import commit_message, headline, terminal
from kernelopt.engine.report.text import escape, fenced, printable

__all__ = ["commit_message", "escape", "fenced", "headline", "printable", "render", "terminal"]
