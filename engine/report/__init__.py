"""A run's result in words: Markdown for GitHub, and a short form for the terminal."""

from kernelopt.engine.report.markdown import render
from kernelopt.engine.report.summary import render_commit_message, render_headline, render_terminal
from kernelopt.engine.report.text import escape, fence, sanitize

__all__ = [
    "escape",
    "fence",
    "render",
    "render_commit_message",
    "render_headline",
    "render_terminal",
    "sanitize",
]
