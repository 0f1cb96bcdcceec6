"""Refuses to build from a clone without symbolic links, which would give an empty wheel."""

from pathlib import Path

from setuptools import setup

for link in ("bot", "engine", "examples"):
    if not (Path(__file__).parent / "src" / "kernelopt" / link).is_dir():
        raise SystemExit(
            f"src/kernelopt/{link} must be a symbolic link to ../../{link}. "
            "Clone again with `git clone -c core.symlinks=true`."
        )

setup()
