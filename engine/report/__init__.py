"""This package renders a run's result: as Markdown for GitHub, and as text for a terminal."""

from kernelopt.engine.report.markdown import render, render_comparisons
from kernelopt.engine.report.summary import render_commit_message, render_headline, render_terminal
from kernelopt.engine.report.text import sanitize

__all__ = [
    "render",
    "render_commit_message",
    "render_comparisons",
    "render_headline",
    "render_terminal",
    "sanitize",
]
