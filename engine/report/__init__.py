"""A run's result in words: Markdown for GitHub, and a short form for the terminal."""

from kernelopt.engine.report.markdown import render
from kernelopt.engine.report.summary import headline, terminal
from kernelopt.engine.report.text import escape, fenced, printable

__all__ = ["escape", "fenced", "headline", "printable", "render", "terminal"]
